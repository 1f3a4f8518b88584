// The rules that cuBLAS and cuBLASLt share.
#pragma once

#include <array>
#include <cstddef>
#include <set>
#include <span>

#include "cublas/api.h"

namespace emulator {

// What decides a GEMM's kernel: m, n, k, and the type of C or the mode of the scales.
using GemmShape = std::array<int, 4>;

// What creating a handle needs. It returns the current device.
int start_library(const char* symbol);

void require_current(const char* symbol, int device);

void check_workspace(int device, const void* workspace, size_t bytes);

// In a capture, the library allocates if it has no workspace, and loads kernels for a shape it has
// not seen. Either may or may not work on a given GPU, so neither is allowed here.
void check_capture(const char* symbol, int device, CUstream stream, std::span<char> workspace,
                   std::set<GemmShape>& shapes_issued, const GemmShape& shape);

// Shows a workspace that was freed, or that shares its first page with live data.
void scribble(std::span<char> workspace);

}  // namespace emulator

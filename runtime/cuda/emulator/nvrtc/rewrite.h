// The three changes made to a program before g++ sees it. None moves a line.
#pragma once

#include "nvrtc/program.h"

namespace emulator {

// Replaces ptx.cuh, applies CUDA_EMULATOR_PATCH_*, and declares a `Listing` beside each kernel.
// It returns only the files that the main one includes.
Sources rewrite(Sources sources, const std::string& main_name);

}  // namespace emulator

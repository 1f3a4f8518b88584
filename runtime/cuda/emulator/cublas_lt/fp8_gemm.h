#pragma once

#include <cstddef>

#include "device/numbers.h"

namespace emulator {

constexpr size_t SCALED_BLOCK = 128;

// d[j * m + i] = dot(a + i * k, b + j * k) with scales, for i < m and j < n.
//
// By rows, the scales are a_scales[i] and b_scales[j]. By blocks, those of the l-th 128 values are
// a_scales[i / 128 * stride + l], with the blocks of k rounded up to 4 as the stride, and
// b_scales[l * n + j].
struct Fp8Gemm {
  size_t m;
  size_t n;
  size_t k;
  bool is_by_block;
  const e4m3* a;
  const float* a_scales;
  const e4m3* b;
  const float* b_scales;
  bf16* d;

  size_t blocks() const { return is_by_block ? (k + SCALED_BLOCK - 1) / SCALED_BLOCK : 1; }
  size_t a_scale_stride() const { return (blocks() + 3) / 4 * 4; }
  size_t a_scale_count() const {
    return is_by_block ? (m + SCALED_BLOCK - 1) / SCALED_BLOCK * a_scale_stride() : m;
  }
  size_t b_scale_count() const { return blocks() * n; }
};

void multiply(const Fp8Gemm& gemm);

}  // namespace emulator

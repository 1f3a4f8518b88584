// Conversions to and from FP8 (E4M3), which has a sign, four bits of exponent and three of
// mantissa.
#pragma once

#include "common.cuh"

constexpr float LARGEST_E4M3 = 448;

// Bytes 0 and 2 of a word, or bytes 1 and 3, as a pair of bf16 values that are 2^120 times too
// small. The bits only move, and an FP8 subnormal becomes a bf16 subnormal.
DEVICE u32 tiny_e4m3_pair(u32 word, int first_byte) {
  const u32 in_high_bytes = first_byte == 0 ? word << 8 : word;
  return (in_high_bytes & 0x80008000) | (in_high_bytes >> 4 & 0x07f007f0);
}

// The same pair at its true size.
DEVICE u32 e4m3_pair(u32 word, int first_byte) {
  constexpr u32 TWO_TO_THE_120 = 0x7b807b80;
  return multiply_bf16(tiny_e4m3_pair(word, first_byte), TWO_TO_THE_120);
}

#if __CUDA_ARCH__ < 890
// What `pack_e4m3` does with each value, for the GPUs that lack its instruction.
DEVICE u32 to_e4m3(float value) {
  constexpr u32 NAN_CODE = 0x7f;
  constexpr float SMALLEST_NORMAL = 1.0f / 64;
  // From this number on, floats are as far apart as FP8's subnormals.
  constexpr float SUBNORMAL_ROUNDER = 16384;
  constexpr int DROPPED_BITS = 20;
  constexpr u32 EXPONENT_OFFSET = 120 << 3;
  const float magnitude = fminf(fabsf(value), LARGEST_E4M3);
  const u32 bits = __float_as_uint(magnitude);
  const u32 rounded = bits + (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1);
  const u32 code = magnitude < SMALLEST_NORMAL
                       ? __float_as_uint(magnitude + SUBNORMAL_ROUNDER) & 0xf
                       : (rounded >> DROPPED_BITS) - EXPONENT_OFFSET;
  return value != value ? NAN_CODE : code | (__float_as_uint(value) >> 24 & 0x80);
}

DEVICE u32 pack_e4m3(float low, float high) {
  return to_e4m3(low) | to_e4m3(high) << 8;
}
#endif

// Four values as a word, the first in its lowest byte.
DEVICE u32 e4m3_word(float a, float b, float c, float d) {
  return pack_e4m3(a, b) | pack_e4m3(c, d) << 16;
}

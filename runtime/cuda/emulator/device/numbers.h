// Conversions between float, bf16 and FP8, for kernels and libraries alike.
#pragma once

namespace emulator {

using bf16 = unsigned short;

inline float from_bf16(bf16 value) {
  return __builtin_bit_cast(float, static_cast<unsigned>(value) << 16);
}

// To the nearest, with ties to even. Every NaN becomes the GPU's canonical one.
inline bf16 to_bf16(float value) {
  constexpr bf16 CANONICAL_NAN = 0x7fff;
  constexpr unsigned JUST_UNDER_HALF = 0x7fff;
  const auto bits = __builtin_bit_cast(unsigned, value);
  const unsigned odd = (bits >> 16) & 1;
  const auto rounded = static_cast<bf16>((bits + JUST_UNDER_HALF + odd) >> 16);
  return __builtin_isnan(value) != 0 ? CANONICAL_NAN : rounded;
}

// a * b + c, rounded once. The product is exact in a double, and so is the sum unless one term is
// too small to matter. Rounding that to odd keeps the second rounding from being a double one.
inline bf16 multiply_add(bf16 a, bf16 b, bf16 c) {
  const double exact = static_cast<double>(from_bf16(a)) * from_bf16(b) + from_bf16(c);
  const auto nearest = static_cast<float>(exact);
  auto bits = __builtin_bit_cast(unsigned, nearest);
  if (nearest != exact && bits % 2 == 0 && __builtin_isfinite(nearest) != 0) {
    bits += __builtin_fabs(exact) > __builtin_fabsf(nearest) ? 1 : -1;
  }
  return to_bf16(__builtin_bit_cast(float, bits));
}

using e4m3 = unsigned char;

constexpr e4m3 E4M3_NAN = 0x7f;
constexpr e4m3 E4M3_SIGN = 0x80;

inline float from_e4m3(e4m3 code) {
  const int exponent = code >> 3 & 15;
  const int mantissa = code & 7;
  const int steps = exponent == 0 ? mantissa : (8 + mantissa) << (exponent - 1);
  const float magnitude =
      (code & E4M3_NAN) == E4M3_NAN ? __builtin_nanf("") : static_cast<float>(steps) / 512;
  return (code & E4M3_SIGN) != 0 ? -magnitude : magnitude;
}

// To the nearest, with ties to even, by a search among the codes. It saturates.
inline e4m3 to_e4m3(float value) {
  if (__builtin_isnan(value) != 0) {
    return E4M3_NAN;
  }
  const float magnitude = __builtin_fabsf(value);
  int code = 0;
  for (int step = 64; step > 0; step /= 2) {
    code += from_e4m3(code + step) <= magnitude ? step : 0;
  }
  // Above the largest code this is NaN, and so no comparison holds.
  const float middle = (from_e4m3(code) + from_e4m3(code + 1)) / 2;
  code += magnitude > middle || (magnitude == middle && code % 2 == 1) ? 1 : 0;
  return code | (__builtin_signbit(value) != 0 ? E4M3_SIGN : 0);
}

}  // namespace emulator

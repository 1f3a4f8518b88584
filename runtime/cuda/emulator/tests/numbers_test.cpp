// The narrow formats against the host versions of NVIDIA's conversions, for every code.
#include "device/numbers.h"

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cmath>

#include "tests/harness.h"

namespace tests {
namespace {

using emulator::bf16;
using emulator::from_bf16;

TEST(every_fp8_code_has_nvidias_value) {
  for (int code = 0; code < 256; ++code) {
    const float theirs = __half2float(__half(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)));
    const float ours = emulator::from_e4m3(code);
    check(ours == theirs || (std::isnan(ours) && std::isnan(theirs)));
  }
}

// These have every tie between two codes, and the floats on both sides of it.
TEST(every_bf16_and_its_neighbours_round_to_nvidias_fp8_code) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const float value = from_bf16(bits);
    for (const float near :
         {value, std::nextafter(value, 0.0F), std::nextafter(value, 2 * value)}) {
      check(emulator::to_e4m3(near) == __nv_cvt_float_to_fp8(near, __NV_SATFINITE, __NV_E4M3));
    }
  }
}

TEST(a_bf16_multiply_add_rounds_once_and_keeps_subnormals) {
  for (int a = 0; a < 512; ++a) {
    for (int b = 0x7e00; b < 0x7e80; ++b) {
      for (const bf16 c : {0x8000, 0x2f81, 0xbd80, 0x3f81}) {
        const double exact = static_cast<double>(from_bf16(a)) * from_bf16(b) + from_bf16(c);
        check(emulator::multiply_add(a, b, c) == __nv_bfloat16_raw(__double2bfloat16(exact)).x);
      }
    }
  }
}

}  // namespace
}  // namespace tests

// The instructions that C++ cannot spell. No other file has inline PTX, and none needs a header of
// the CUDA toolkit. All but one exist from compute capability 8.0 on.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

// The block's dynamic shared memory.
DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Rounds both to the nearest bf16. `low` comes first in memory.
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a * b + c for each half, rounded once. Subnormals are kept, both as operands and as results.
DEVICE u32 multiply_add_bf16(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

#if __CUDA_ARCH__ >= 890
// Rounds both to the nearest FP8 (E4M3), or to the largest if they are beyond it.
DEVICE u32 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

// 2^x to within 2 ulp. Subnormal results become zero.
DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Starts copying 16 bytes to shared memory. Unless `wanted`, it writes zeros and reads nothing.
DEVICE void copy_async(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

// Makes a group of this thread's copies since the last call.
DEVICE void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's `PENDING` latest groups.
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Loads four 8x8 matrices of 16-bit values from shared memory. Lane `l` points at row `l % 8` of
// matrix `l / 8`, and gets columns `l % 4 * 2` and the next of row `l / 4` of each.
DEVICE void load_matrices(u32 (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// c (16x8, f32) += a (16x16, bf16) times b (16x8, bf16), on the tensor cores. With g = lane / 4 and
// t = lane % 4 * 2, a lane holds these (row, column) and, in a and c, the next column too:
//
//   a: (g, t) (g + 8, t) (g, t + 8) (g + 8, t + 8)     c: (g, t) (g + 8, t)
//   b: (t, g) (t + 8, g), and the next row too
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

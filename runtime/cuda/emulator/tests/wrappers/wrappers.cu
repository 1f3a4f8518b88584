// For the real NVRTC: each use of the product's ptx.cuh three times over. `ours` must compile to
// the same machine code as `nvidia`, which uses NVIDIA's own wrappers. `mistaken` must not.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "ptx.cuh"

struct Ours {
  static DEVICE void multiply(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    mma(c, a, b0, b1);
  }

  static DEVICE void load(u32 (&out)[4], const void* row) { load_matrices(out, row); }

  static DEVICE void load_transposed(u32 (&out)[4], const void* row) {
    load_matrices_transposed(out, row);
  }

  static DEVICE void copy(void* to, const void* from, bool wanted) { copy_async(to, from, wanted); }

  static DEVICE void commit() { commit_copies(); }

  static DEVICE void wait() { wait_for_copies<1>(); }

  static DEVICE u32 pack(float low, float high) { return pack_bf16(low, high); }

  static DEVICE u32 multiply_add(u32 a, u32 b, u32 c) { return multiply_add_bf16(a, b, c); }

#if __CUDA_ARCH__ >= 890
  static DEVICE u32 pack_fp8(float low, float high) { return pack_e4m3(low, high); }
#endif
};

struct Nvidia {
  using Row = cute::uint128_t;

  static DEVICE void multiply(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0,
                                              b1, c[0], c[1], c[2], c[3]);
  }

  static DEVICE void load(u32 (&out)[4], const void* row) {
    cute::SM75_U32x4_LDSM_N::copy(*static_cast<const Row*>(row), out[0], out[1], out[2], out[3]);
  }

  static DEVICE void load_transposed(u32 (&out)[4], const void* row) {
    cute::SM75_U16x8_LDSM_T::copy(*static_cast<const Row*>(row), out[0], out[1], out[2], out[3]);
  }

  static DEVICE void copy(void* to, const void* from, bool wanted) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Row>::copy(*static_cast<const Row*>(from),
                                                     *static_cast<Row*>(to), wanted);
  }

  static DEVICE void commit() { cute::cp_async_fence(); }

  static DEVICE void wait() { cute::cp_async_wait<1>(); }

  static DEVICE u32 pack(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const u32*>(&pair);
  }

  static DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
    const auto pair = [](u32 bits) { return *reinterpret_cast<const __nv_bfloat162*>(&bits); };
    const __nv_bfloat162 result = __hfma2(pair(a), pair(b), pair(c));
    return *reinterpret_cast<const u32*>(&result);
  }

  static DEVICE u32 pack_fp8(float low, float high) {
    return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, __NV_E4M3);
  }
};

struct Mistaken {
  static DEVICE void multiply(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    mma(c, {a[0], a[2], a[1], a[3]}, b0, b1);
  }

  static DEVICE void load(u32 (&out)[4], const void* row) { load_matrices_transposed(out, row); }

  static DEVICE void load_transposed(u32 (&out)[4], const void* row) { load_matrices(out, row); }

  static DEVICE void copy(void* to, const void* from, bool wanted) {
    copy_async(to, from, !wanted);
  }

  static DEVICE void commit() {}

  static DEVICE void wait() { wait_for_copies<2>(); }

  static DEVICE u32 pack(float low, float high) { return pack_bf16(high, low); }

  static DEVICE u32 multiply_add(u32 a, u32 b, u32 c) { return multiply_add_bf16(a, c, b); }

#if __CUDA_ARCH__ >= 890
  static DEVICE u32 pack_fp8(float low, float high) { return pack_e4m3(high, low); }
#endif
};

DEVICE uint4* own_row() {
  return reinterpret_cast<uint4*>(shared_memory()) + threadIdx.x;
}

template <typename Wrappers>
DEVICE void use_mma(uint4* data) {
  const uint4 a = data[0];
  const uint4 b = data[1];
  float4& sums = reinterpret_cast<float4*>(data)[2];
  float c[4] = {sums.x, sums.y, sums.z, sums.w};
  Wrappers::multiply(c, {a.x, a.y, a.z, a.w}, b.x, b.y);
  sums = make_float4(c[0], c[1], c[2], c[3]);
}

template <typename Wrappers>
DEVICE void use_ldmatrix(uint4* data) {
  u32 out[4];
  Wrappers::load(out, own_row());
  *data = make_uint4(out[0], out[1], out[2], out[3]);
}

template <typename Wrappers>
DEVICE void use_ldmatrix_transposed(uint4* data) {
  u32 out[4];
  Wrappers::load_transposed(out, own_row());
  *data = make_uint4(out[0], out[1], out[2], out[3]);
}

template <typename Wrappers>
DEVICE void use_copy(uint4* data) {
  Wrappers::copy(own_row(), data, threadIdx.x < blockIdx.x);
}

template <typename Wrappers>
DEVICE void use_commit(uint4* data) {
  Nvidia::copy(own_row(), data, true);
  Wrappers::commit();
  Nvidia::wait();
}

template <typename Wrappers>
DEVICE void use_wait(uint4* data) {
  Nvidia::copy(own_row(), data, true);
  Nvidia::commit();
  Wrappers::wait();
}

template <typename Wrappers>
DEVICE void use_pack(uint4* data) {
  data->z = Wrappers::pack(__uint_as_float(data->x), __uint_as_float(data->y));
}

template <typename Wrappers>
DEVICE void use_multiply_add(uint4* data) {
  data->w = Wrappers::multiply_add(data->x, data->y, data->z);
}

template <typename Wrappers>
DEVICE void use_pack_fp8(uint4* data) {
  data->z = Wrappers::pack_fp8(__uint_as_float(data->x), __uint_as_float(data->y));
}

#define KERNEL(name, use)                        \
  extern "C" __global__ void name(uint4* data) { \
    use(data + threadIdx.x);                     \
  }

#define COMPARE(name)                       \
  KERNEL(ours_##name, use_##name<Ours>)     \
  KERNEL(nvidia_##name, use_##name<Nvidia>) \
  KERNEL(mistaken_##name, use_##name<Mistaken>)

COMPARE(mma)
COMPARE(ldmatrix)
COMPARE(ldmatrix_transposed)
COMPARE(copy)
COMPARE(commit)
COMPARE(wait)
COMPARE(pack)
COMPARE(multiply_add)
#if __CUDA_ARCH__ >= 890
COMPARE(pack_fp8)
#endif

// Stands in for the product's ptx.cuh: the same functions, written from the PTX ISA. The warp-wide
// ones hand their operands to simt/warp.cpp.
#pragma once

#include "builtins.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

namespace emulator {

inline void require_shared_vector(const void* address, Place place) {
  const u64 offset = reinterpret_cast<u64>(address) - reinterpret_cast<u64>(block->shared);
  if (offset >= block->shared_bytes || block->shared_bytes - offset < VECTOR_BYTES) {
    fault(place, "shared memory out of range");
  }
  if (offset % VECTOR_BYTES != 0) {
    fault(place, "misaligned access to shared memory");
  }
}

inline void ldmatrix(Operation operation, u32 (&out)[4], const void* row, Place place) {
  require_shared_vector(row, place);
  Exchange& exchange = block->exchange;
  const unsigned lane = thread->lane;
  exchange.rows[lane] = row;
  __builtin_memcpy(exchange.rows_seen[lane], row, VECTOR_BYTES);
  stop_at(operation, place);
  __builtin_memcpy(out, exchange.loaded[lane], sizeof(out));
}

}  // namespace emulator

DEVICE char* shared_memory() {
  return emulator::block->shared;
}

DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(static_cast<const char*>(pointer) - shared_memory());
}

// cvt.rn.bf16x2.f32
DEVICE u32 pack_bf16(float low, float high) {
  return emulator::to_bf16(low) | static_cast<u32>(emulator::to_bf16(high)) << 16;
}

// fma.rn.bf16x2
DEVICE u32 multiply_add_bf16(u32 a, u32 b, u32 c) {
  return emulator::multiply_add(a, b, c) |
         static_cast<u32>(emulator::multiply_add(a >> 16, b >> 16, c >> 16)) << 16;
}

#if __CUDA_ARCH__ >= 890
// cvt.rn.satfinite.e4m3x2.f32
DEVICE u32 pack_e4m3(float low, float high) {
  return emulator::to_e4m3(low) | static_cast<u32>(emulator::to_e4m3(high)) << 8;
}
#endif

// ex2.approx.ftz.f32
DEVICE float fast_exp2(float x) {
  constexpr float SMALLEST_NORMAL_EXPONENT = -126;
  return x < SMALLEST_NORMAL_EXPONENT ? 0 : __builtin_exp2f(x);
}

// cp.async.cg.shared.global, with a source size of 16 or 0
DEVICE void copy_async(void* to, const void* from, bool wanted,
                       emulator::Place place = emulator::Place::here()) {
  emulator::require_shared_vector(to, place);
  if (reinterpret_cast<u64>(from) % emulator::VECTOR_BYTES != 0) {
    emulator::fault(place, "misaligned source of cp.async");
  }
  if (wanted && from == nullptr) {
    emulator::fault(place, "null source of cp.async");
  }
  // On x86-64, reading beyond the address space gives a signal that does not name the address.
  constexpr int ADDRESS_BITS = 47;
  if (reinterpret_cast<u64>(from) >> ADDRESS_BITS != 0) {
    emulator::fault(place, "source of cp.async outside the address space");
  }
  // Stricter than CUDA: a source that is not wanted must be null or readable. Otherwise an address
  // made of an entry past the end of a table would go unnoticed.
  if (!wanted && from != nullptr) {
    static_cast<void>(*static_cast<const volatile char*>(from));
  }
  emulator::block->services->start_copy(threadIdx.x, to, wanted ? from : nullptr);
}

// cp.async.commit_group
DEVICE void commit_copies() {
  emulator::block->services->commit_copies(threadIdx.x);
}

// cp.async.wait_group
template <int PENDING>
DEVICE void wait_for_copies() {
  emulator::block->services->wait_for_copies(threadIdx.x, PENDING);
}

// ldmatrix.sync.aligned.m8n8.x4.shared.b16
DEVICE void load_matrices(u32 (&out)[4], const void* row,
                          emulator::Place place = emulator::Place::here()) {
  emulator::ldmatrix(emulator::Operation::LOAD_MATRICES, out, row, place);
}

// ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16
DEVICE void load_matrices_transposed(u32 (&out)[4], const void* row,
                                     emulator::Place place = emulator::Place::here()) {
  emulator::ldmatrix(emulator::Operation::LOAD_MATRICES_TRANSPOSED, out, row, place);
}

// mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1,
                emulator::Place place = emulator::Place::here()) {
  emulator::Exchange& exchange = emulator::block->exchange;
  const unsigned lane = emulator::thread->lane;
  __builtin_memcpy(exchange.a[lane], a, sizeof(a));
  exchange.b[lane][0] = b0;
  exchange.b[lane][1] = b1;
  __builtin_memcpy(exchange.c[lane], c, sizeof(c));
  emulator::stop_at(emulator::Operation::MMA, place);
  __builtin_memcpy(c, exchange.c[lane], sizeof(c));
}

// How much a kernel may take of a multiprocessor, and how many of its blocks then fit one.
#include <algorithm>

#include "common/settings.h"
#include "driver/context.h"
#include "driver/module.h"
#include "simt/scheduler.h"

using namespace emulator;

namespace {

// The system takes this much shared memory beside each block's own.
constexpr size_t RESERVED_SHARED_BYTES = 1 << 10;
constexpr size_t SHARED_GRANULE_BYTES = 128;
constexpr size_t REGISTERS = 64 << 10;
// g++ allots none, so each thread is taken to have this many, as far as one block leaves room.
// That allows 512 threads, so a multiprocessor's limits of threads and of blocks never bind.
constexpr size_t REGISTERS_PER_THREAD = 128;

size_t multiprocessor_shared_bytes() {
  switch (settings().capability) {
    case 86:
    case 89:
    case 120:
    case 121:
      return 100 << 10;
    case 80:
    case 87:
      return 164 << 10;
    case 90:
    case 100:
    case 103:
    case 110:
      return 228 << 10;
    default:
      refuse(CUDA_ERROR_NOT_SUPPORTED, "the limits of this compute capability are not emulated");
  }
}

}  // namespace

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return call(__func__, CUDA_ERROR_INVALID_VALUE, [&] {
    const auto function = find_function(handle);
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED,
            "only the limit of dynamic shared memory is emulated");
    require(value >= 0 && value + RESERVED_SHARED_BYTES <= multiprocessor_shared_bytes(),
            CUDA_ERROR_INVALID_VALUE);
    function->max_shared_bytes = value;
  });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction handle, int threads,
                                                     size_t shared_bytes) {
  return call(__func__, CUDA_ERROR_UNKNOWN, [&] {
    const auto function = find_function(handle);
    require(threads > 0, CUDA_ERROR_INVALID_VALUE, "a block needs a thread");
    const auto block_threads = static_cast<unsigned>(threads);
    if (block_threads > function->kernel->max_threads ||
        shared_bytes > function->max_shared_bytes) {
      *blocks = 0;
      return;
    }
    const size_t registers = round_up(block_threads, WARP_LANES) * REGISTERS_PER_THREAD;
    const size_t shared = round_up(shared_bytes + RESERVED_SHARED_BYTES, SHARED_GRANULE_BYTES);
    *blocks = static_cast<int>(std::min(REGISTERS / std::min(registers, REGISTERS),
                                        multiprocessor_shared_bytes() / shared));
  });
}

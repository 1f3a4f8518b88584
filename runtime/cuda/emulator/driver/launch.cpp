// Kernel launches.
#include <cstring>

#include "driver/allocations.h"
#include "driver/module.h"
#include "driver/stream.h"
#include "simt/scheduler.h"

using namespace emulator;

namespace {

constexpr unsigned MAX_GRID_X = 0x7fffffff;
constexpr unsigned MAX_GRID_Y_Z = 0xffff;
constexpr size_t MAX_ARGUMENT_BYTES = 4096;

// A launch with its own copy of the arguments.
class FrozenLaunch {
 public:
  FrozenLaunch(const Context& context, std::shared_ptr<const Function> function,
               const Launch& launch, void* const* arguments)
      : context_(context), function_(std::move(function)), launch_(launch) {
    for (const auto [offset, bytes] : function_->slots) {
      require(offset + bytes <= MAX_ARGUMENT_BYTES, CUDA_ERROR_INVALID_VALUE,
              "the arguments exceed 4 KiB");
      storage_.resize(round_up(offset + bytes, sizeof(Chunk)) / sizeof(Chunk));
      std::memcpy(at(offset), *arguments++, bytes);
    }
  }

  void operator()() {
    const auto module = function_->module.lock();
    if (module == nullptr) {
      fatal(function_->name + ": its module was unloaded");
    }
    std::vector<void*> arguments;
    arguments.reserve(function_->slots.size());
    for (const auto& slot : function_->slots) {
      arguments.push_back(at(slot.offset));
    }
    context_.scheduler->run(launch_, arguments.data());
    check_allocations();
  }

 private:
  // As aligned as a parameter can be.
  struct alignas(64) Chunk {
    const void* words[8];
  };

  char* at(size_t offset) { return reinterpret_cast<char*>(storage_.data()) + offset; }

  // Any word of the arguments may be a pointer. Checking now lets the message name the kernel.
  void check_allocations() const {
    for (const Chunk& chunk : storage_) {
      for (const void* word : chunk.words) {
        const auto allocation = allocations().find(word);
        if (allocation == nullptr) {
          continue;
        }
        if (allocation->memory() == Memory::DEVICE && allocation->device() != context_.device) {
          fatal(function_->name + ": an argument points at another device's memory");
        }
        allocation->check_margins(function_->name.c_str());
      }
    }
  }

  const Context& context_;
  std::shared_ptr<const Function> function_;
  Launch launch_;
  std::vector<Chunk> storage_;
};

void check_shape(const Launch& launch, const Function& function) {
  const auto [x, y, z] = launch.grid;
  require(x > 0 && y > 0 && z > 0, CUDA_ERROR_INVALID_VALUE, "the grid is empty");
  require(x <= MAX_GRID_X && y <= MAX_GRID_Y_Z && z <= MAX_GRID_Y_Z, CUDA_ERROR_INVALID_VALUE,
          "the grid is too large");
  require(launch.threads > 0 && launch.threads <= MAX_BLOCK_THREADS, CUDA_ERROR_INVALID_VALUE,
          "a block has 1 to 1024 threads");
  if (launch.threads > launch.kernel->max_threads) {
    refuse(CUDA_ERROR_INVALID_VALUE,
           format("%u threads exceed the launch bound of %s, which is %u", launch.threads,
                  launch.kernel->name, launch.kernel->max_threads));
  }
  require(launch.threads % WARP_LANES == 0, CUDA_ERROR_NOT_SUPPORTED,
          "only whole warps are emulated");
  require(launch.shared_bytes <= function.max_shared_bytes, CUDA_ERROR_INVALID_VALUE,
          "shared memory exceeds the function's limit");
}

}  // namespace

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream_handle, void** arguments, void** extra) {
  const char* symbol = __func__;
  return call(symbol, CUDA_ERROR_LAUNCH_FAILED, [&] {
    Context& context = current_context();
    const auto stream = find_stream(stream_handle);
    const auto function = context.functions.get(handle);
    const auto module = function->module.lock();
    require(module != nullptr, CUDA_ERROR_INVALID_HANDLE, "the module was unloaded");
    require(block_y == 1 && block_z == 1, CUDA_ERROR_NOT_SUPPORTED, "only 1-D blocks are emulated");
    require(extra == nullptr, CUDA_ERROR_NOT_SUPPORTED, "`extra` is not emulated");
    require(arguments != nullptr || function->slots.empty(), CUDA_ERROR_INVALID_VALUE,
            "the arguments are missing");
    const Launch launch = {
        .kernel = function->kernel,
        .grid = {grid_x, grid_y, grid_z},
        .threads = block_x,
        .shared_bytes = shared_bytes,
    };
    check_shape(launch, *function);
    stream->enqueue({symbol, FrozenLaunch(context, function, launch, arguments)});
  });
}

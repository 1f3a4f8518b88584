// Initialisation, and the life of contexts.
#include "driver/context.h"

#include <vector>

#include "common/settings.h"
#include "driver/allocations.h"
#include "simt/scheduler.h"

namespace emulator {
namespace {

std::atomic<bool> initialized = false;
thread_local Context* current = nullptr;
// Keeps a first retain apart from a last release.
std::mutex lifetime_mutex;

std::vector<Context>& contexts() {
  static auto& contexts = *new std::vector<Context>(settings().devices);
  return contexts;
}

void require_initialized() {
  require(initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
}

void destroy_contents(Context& context) {
  context.streams.clear();
  context.events.clear();
  context.modules.clear();
  context.functions.clear();
  context.graphs.clear();
  context.executable_graphs.clear();
  context.scheduler.reset();
  context.sticky_error = CUDA_SUCCESS;
  context.has_injected_fault = false;
  allocations().free_all(context.device);
}

Context* find_context(CUcontext handle) {
  for (Context& context : contexts()) {
    if (handle == reinterpret_cast<CUcontext>(&context)) {
      return &context;
    }
  }
  refuse(CUDA_ERROR_INVALID_CONTEXT, "not a context");
}

}  // namespace

Context& current_context() {
  require_initialized();
  require(current != nullptr, CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
  require(current->references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context was released");
  const CUresult error = current->sticky_error;
  require(error == CUDA_SUCCESS, error);
  return *current;
}

Context& context_of(int device) {
  return contexts()[device];
}

void require_device(CUdevice device) {
  require_initialized();
  require(device >= 0 && device < settings().devices, CUDA_ERROR_INVALID_DEVICE);
}

}  // namespace emulator

using namespace emulator;

CUresult cuInit(unsigned flags) {
  return call(__func__, CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    require(settings().devices > 0, CUDA_ERROR_NO_DEVICE);
    initialized = true;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return call(__func__, CUDA_ERROR_DEVICE_UNAVAILABLE, [&] {
    require_device(device);
    Context& context = contexts()[device];
    const std::scoped_lock lock(lifetime_mutex);
    if (context.references == 0) {
      context.device = device;
      context.scheduler = std::make_shared<Scheduler>();
    }
    ++context.references;
    *handle = reinterpret_cast<CUcontext>(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return call(__func__, CUDA_ERROR_INVALID_CONTEXT, [&] {
    require_device(device);
    Context& context = contexts()[device];
    const std::scoped_lock lock(lifetime_mutex);
    require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (--context.references == 0) {
      destroy_contents(context);
    }
  });
}

// No profiler can attach, so these two only show in the trace. cuda.h does not declare them.
extern "C" CUresult cuProfilerStart() {
  return call(__func__, CUDA_ERROR_INVALID_CONTEXT, [] { current_context(); });
}

extern "C" CUresult cuProfilerStop() {
  return call(__func__, CUDA_ERROR_INVALID_CONTEXT, [] { current_context(); });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return call(__func__, CUDA_ERROR_INVALID_CONTEXT, [&] {
    require_initialized();
    current = handle != nullptr ? find_context(handle) : nullptr;
  });
}

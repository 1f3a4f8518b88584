#include "cublas/rules.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "common/call.h"
#include "common/driver_services.h"
#include "common/settings.h"
#include "simt/pages.h"

namespace emulator {
namespace {

constexpr size_t WORKSPACE_ALIGNMENT = 256;

// cuBLAS loads a kernel onto a device when a shape first needs it.
void load_kernel(const char* symbol, int device, const GemmShape& shape) {
  static std::mutex mutex;
  static auto& loaded = *new std::set<std::pair<int, GemmShape>>;
  const std::scoped_lock lock(mutex);
  if (loaded.contains({device, shape})) {
    return;
  }
  const std::string action =
      format("loading the kernel for m=%d n=%d k=%d", shape[0], shape[1], shape[2]);
  require(load_driver()->forbid_once_collectives_begin(symbol, action.c_str()) == CUDA_SUCCESS,
          CUBLAS_STATUS_NOT_SUPPORTED);
  loaded.emplace(device, shape);
}

}  // namespace

int start_library(const char* symbol) {
  DriverServices* driver = load_driver();
  if (driver == nullptr) {
    refuse(CUBLAS_STATUS_NOT_INITIALIZED, "libcuda.so.1 is missing, or is not the emulator's");
  }
  require(major_version(settings().toolkit_version) <= major_version(settings().driver_version),
          CUBLAS_STATUS_NOT_INITIALIZED);
  const int device = driver->current_device(symbol);
  require(device >= 0, CUBLAS_STATUS_NOT_INITIALIZED);
  require(driver->forbid_in_capture(symbol) == CUDA_SUCCESS, CUBLAS_STATUS_NOT_INITIALIZED);
  require(driver->forbid_once_collectives_begin(symbol, "allocation") == CUDA_SUCCESS,
          CUBLAS_STATUS_ALLOC_FAILED);
  return device;
}

void require_current(const char* symbol, int device) {
  const int current = load_driver()->current_device(symbol);
  require(current >= 0, CUBLAS_STATUS_EXECUTION_FAILED);
  require(current == device, CUBLAS_STATUS_EXECUTION_FAILED,
          "the handle belongs to another device than the current one");
}

void check_workspace(int device, const void* workspace, size_t bytes) {
  require(reinterpret_cast<uintptr_t>(workspace) % WORKSPACE_ALIGNMENT == 0,
          CUBLAS_STATUS_INVALID_VALUE, "the workspace is not aligned to 256 bytes");
  require(bytes == 0 || load_driver()->is_device_range(device, workspace, bytes),
          CUBLAS_STATUS_INVALID_VALUE, "the workspace is not within an allocation of this device");
}

void check_capture(const char* symbol, int device, CUstream stream, std::span<char> workspace,
                   std::set<GemmShape>& shapes_issued, const GemmShape& shape) {
  if (!load_driver()->is_capturing(symbol, stream)) {
    load_kernel(symbol, device, shape);
    shapes_issued.insert(shape);
    return;
  }
  require(!workspace.empty(), CUBLAS_STATUS_NOT_SUPPORTED,
          "a product in a capture needs a workspace, and cublasSetStream resets it");
  if (!shapes_issued.contains(shape)) {
    refuse(CUBLAS_STATUS_NOT_SUPPORTED, format("m=%d n=%d k=%d was never issued outside a capture",
                                               shape[0], shape[1], shape[2]));
  }
}

void scribble(std::span<char> workspace) {
  std::ranges::fill(workspace.first(std::min(workspace.size(), PAGE_BYTES)), POISON);
}

}  // namespace emulator

// What the driver says about itself and its devices.
#include <cstdio>

#include "common/settings.h"
#include "driver/context.h"

using namespace emulator;

CUresult cuDriverGetVersion(int* version) {
  return call(__func__, CUDA_ERROR_UNKNOWN, [&] { *version = settings().driver_version; });
}

CUresult cuDeviceGetCount(int* count) {
  return call(__func__, CUDA_ERROR_UNKNOWN, [&] {
    // cuInit succeeds only if there is a first device.
    require_device(0);
    *count = settings().devices;
  });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, CUDA_ERROR_INVALID_DEVICE, [&] {
    require_device(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
  return call(__func__, CUDA_ERROR_INVALID_DEVICE, [&] {
    require_device(device);
    require(capacity > 0, CUDA_ERROR_INVALID_VALUE, "the buffer is empty");
    std::snprintf(name, capacity, "CUDA emulator (not a GPU)");
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call(__func__, CUDA_ERROR_INVALID_DEVICE, [&] {
    require_device(device);
    switch (attribute) {
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *value = major_capability(settings().capability);
        break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        *value = minor_capability(settings().capability);
        break;
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = settings().multiprocessors;
        break;
      case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
        // Far less than a GPU's, so that a benchmark empties it quickly.
        *value = 64 << 10;
        break;
      default:
        refuse(CUDA_ERROR_NOT_SUPPORTED, format("attribute %d is not emulated", attribute));
    }
  });
}

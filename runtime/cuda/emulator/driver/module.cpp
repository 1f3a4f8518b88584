#include "driver/module.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>

#include "common/cubin.h"
#include "common/device_headers.h"
#include "common/hash.h"
#include "common/settings.h"
#include "driver/collectives.h"
#include "driver/stream.h"
#include "simt/pages.h"

namespace emulator {

Module::Module(std::string_view shared_object)
    : file_(memfd_create("cuda-emulator-module", MFD_CLOEXEC)) {
  require(file_.write(shared_object), CUDA_ERROR_OUT_OF_MEMORY, "cannot create a file in memory");
  library_ = dlopen(format("/proc/self/fd/%d", file_.descriptor()).c_str(), RTLD_NOW);
  if (library_ == nullptr) {
    refuse(CUDA_ERROR_INVALID_IMAGE, dlerror());
  }
}

Module::~Module() {
  dlclose(library_);
}

const Kernel* Module::find(std::string_view name) const {
  const Kernel* kernel = *static_cast<const Kernel**>(dlsym(library_, KERNEL_LIST_SYMBOL));
  while (kernel != nullptr && kernel->name != name) {
    kernel = kernel->next;
  }
  return kernel;
}

std::shared_ptr<Function> find_function(CUfunction handle) {
  auto function = current_context().functions.get(handle);
  require(!function->module.expired(), CUDA_ERROR_INVALID_HANDLE, "the module was unloaded");
  return function;
}

}  // namespace emulator

using namespace emulator;

namespace {

constexpr int FIRST_DRIVER_WITH_PARAM_INFO = 12040;

// A cubin runs on the capability it was built for, and on later ones of the same major number.
bool runs_here(int architecture) {
  return major_capability(architecture) == major_capability(settings().capability) &&
         architecture <= settings().capability;
}

std::string_view shared_object_in(const void* image) {
  CubinHeader header = {};
  // The image has no length, so nothing more is read from one that is not ours.
  std::memcpy(&header.magic, image, sizeof(header.magic));
  require(header.magic == CubinHeader::MAGIC, CUDA_ERROR_INVALID_IMAGE);
  std::memcpy(&header, image, sizeof(header));
  require(header.device_headers_hash == device_headers_hash(), CUDA_ERROR_INVALID_IMAGE,
          "the cubin is from another version of the emulator");
  require(major_version(header.toolkit_version) <= major_version(settings().driver_version),
          CUDA_ERROR_INVALID_IMAGE);
  require(runs_here(header.architecture), CUDA_ERROR_NO_BINARY_FOR_GPU);
  const std::string_view object(static_cast<const char*>(image) + sizeof(header),
                                header.object_bytes);
  require(Hash().add(object).value() == header.object_hash, CUDA_ERROR_INVALID_IMAGE);
  return object;
}

std::vector<Function::Slot> lay_out_parameters(const Kernel& kernel) {
  std::vector<Function::Slot> slots;
  size_t end = 0;
  for (unsigned index = 0; index < kernel.parameter_count; ++index) {
    const Parameter parameter = kernel.parameters[index];
    const size_t offset = round_up(end, parameter.alignment);
    slots.push_back({.offset = offset, .bytes = parameter.bytes});
    end = offset + parameter.bytes;
  }
  return slots;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return call(__func__, CUDA_ERROR_INVALID_IMAGE, [&] {
    Context& context = current_context();
    forbid_in_capture("loading a module");
    forbid_once_collectives_begin(context, "loading a module");
    *handle = context.modules.add(std::make_shared<Module>(shared_object_in(image)));
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return call(__func__, CUDA_ERROR_LAUNCH_FAILED, [&] {
    Context& context = current_context();
    prepare_to_free(context);
    context.modules.remove(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module_handle, const char* name) {
  return call(__func__, CUDA_ERROR_NOT_FOUND, [&] {
    Context& context = current_context();
    // CUDA loads a kernel's code lazily, when it is first asked for.
    forbid_in_capture("loading a function");
    forbid_once_collectives_begin(context, "loading a function");
    const auto module = context.modules.get(module_handle);
    const Kernel* kernel = module->find(name);
    if (kernel == nullptr) {
      refuse(CUDA_ERROR_NOT_FOUND);
    }
    *handle = context.functions.add(std::make_shared<Function>(Function{
        .name = format("kernel %s", name),
        .module = module,
        .kernel = kernel,
        .slots = lay_out_parameters(*kernel),
    }));
  });
}

CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t* offset, size_t* bytes) {
  return call(__func__, CUDA_ERROR_INVALID_VALUE, [&] {
    if (settings().driver_version < FIRST_DRIVER_WITH_PARAM_INFO) {
      fatal(format("cuFuncGetParamInfo does not exist in driver %d", settings().driver_version));
    }
    const auto function = find_function(handle);
    require(index < function->slots.size(), CUDA_ERROR_INVALID_VALUE);
    *offset = function->slots[index].offset;
    if (bytes != nullptr) {
      *bytes = function->slots[index].bytes;
    }
  });
}

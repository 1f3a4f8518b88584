// Loaded cubins and their kernels.
#pragma once

#include <cuda.h>

#include <memory>
#include <string_view>
#include <vector>

#include "common/files.h"
#include "device/abi.h"

namespace emulator {

class Module {
 public:
  explicit Module(std::string_view shared_object);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  // Null if there is none of that name.
  const Kernel* find(std::string_view name) const;

 private:
  // dlopen knows a library by its path, so the descriptor in that path must stay taken.
  File file_;
  void* library_ = nullptr;
};

struct Function {
  // Where a parameter lies in the block of a launch's arguments.
  struct Slot {
    size_t offset;
    size_t bytes;
  };

  std::string name;
  std::weak_ptr<const Module> module;
  // It dangles once the module is unloaded.
  const Kernel* kernel;
  std::vector<Slot> slots;
  // Until cuFuncSetAttribute changes it.
  size_t max_shared_bytes = 48 << 10;
};

// Refuses a function of another context, or of a module that was unloaded.
std::shared_ptr<Function> find_function(CUfunction handle);

}  // namespace emulator

// A device's primary context, which is the only kind there is.
#pragma once

#include <cuda.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "common/handles.h"

namespace emulator {

class Module;
class Scheduler;
class Stream;
struct Event;
struct Function;
struct Graph;

struct Context {
  template <typename Handle, typename Object>
  using Table = Handles<Handle, Object, CUDA_ERROR_INVALID_HANDLE>;

  int device = 0;
  std::atomic<int> references = 0;
  // Once set, every call in the context returns it.
  std::atomic<CUresult> sticky_error = CUDA_SUCCESS;
  std::atomic<bool> has_injected_fault = false;

  Table<CUstream, Stream> streams;
  Table<CUevent, Event> events;
  Table<CUmodule, Module> modules;
  Table<CUfunction, Function> functions;
  Table<CUgraph, const Graph> graphs;
  Table<CUgraphExec, const Graph> executable_graphs;
  std::shared_ptr<Scheduler> scheduler;
};

// This thread's context. Refuses the call if there is none, or if it has failed.
Context& current_context();

// That of a device which exists, whatever state it is in.
Context& context_of(int device);

// Refuses the call before cuInit, and for a device that does not exist.
void require_device(CUdevice device);

}  // namespace emulator

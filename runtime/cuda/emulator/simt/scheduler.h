// Runs kernels: one block at a time, and each warp as far ahead of the others as barriers allow,
// which is what makes a missing barrier show.
#pragma once

#include <mutex>
#include <string>

#include "device/abi.h"
#include "simt/async_copies.h"
#include "simt/pages.h"

namespace emulator {

constexpr unsigned MAX_BLOCK_THREADS = 1024;
// The most that any GPU gives a block.
constexpr unsigned MAX_SHARED_BYTES = 227 << 10;

struct Launch {
  const Kernel* kernel;
  Dim3 grid;
  unsigned threads;  // whole warps
  unsigned shared_bytes;
};

class Scheduler final : private Services {
 public:
  Scheduler();

  void run(const Launch& launch, void* const* arguments);

 private:
  class Faults;

  void fault(Place place, const char* cause) const override;
  void start_copy(unsigned thread, void* to, const void* from) override;
  void commit_copies(unsigned thread) override;
  void wait_for_copies(unsigned thread, unsigned pending_groups) override;

  void run_block();
  void run_warp(size_t warp);
  void require_same_stop(const Thread& one, const Thread& other) const;
  [[noreturn, gnu::cold]] void diverged(const Thread& one, const Thread& other) const;
  bool carry_out(const Stop& stop);
  void require_unchanged_rows(const Stop& stop) const;
  std::string describe_block() const;

  Block block_ = {};
  Thread threads_[MAX_BLOCK_THREADS] = {};
  AsyncCopies copies_[MAX_BLOCK_THREADS];
  Fiber own_fiber_ = {};
  const Kernel* kernel_ = nullptr;
  const bool reverse_;
  const Pages stacks_;
  const Pages shared_;
  std::mutex mutex_;
};

}  // namespace emulator

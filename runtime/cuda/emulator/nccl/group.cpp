#include "nccl/group.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "common/report.h"
#include "common/settings.h"

namespace emulator {

void log_event(size_t rank, const char* event, const char* kind, size_t count) {
  if (settings().collective_log < 0) {
    return;
  }
  const std::string line = format("%zu %s %s %zu\n", rank, event, kind, count);
  if (write(settings().collective_log, line.data(), line.size()) < 0) {
    fatal("cannot write to CUDA_EMULATOR_COLLECTIVE_LOG");
  }
}

bool Group::includes(int device) const {
  return std::ranges::count(devices_, device) > 0;
}

bool Group::is_in_use() {
  const std::scoped_lock lock(mutex_);
  return communicators_ > 0 && (in_flight_ > 0 || round_ > 0);
}

bool Group::is_busy() {
  const std::scoped_lock lock(mutex_);
  return in_flight_ > 0 && !aborted_;
}

bool Group::has_run(const Collective& part) {
  const std::scoped_lock lock(mutex_);
  return finished_.contains({part.kind, part.count});
}

void Group::expect_part() {
  const std::scoped_lock lock(mutex_);
  ++in_flight_;
}

void Group::take_part(size_t rank, const Collective& part) {
  std::unique_lock lock(mutex_);
  if (aborted_) {
    return;
  }
  parts_[rank] = part;
  if (++arrived_ == ranks()) {
    finish_round();
    return;
  }
  const size_t round = round_;
  const std::chrono::seconds timeout(settings().collective_timeout);
  const auto is_over = [&] { return round_ != round || aborted_; };
  if (!changed_.wait_for(lock, timeout, is_over) && !has_injected_fault()) {
    fatal(format("a rank skipped a collective: %zu of %zu came within %d s", arrived_, ranks(),
                 settings().collective_timeout));
  }
  changed_.wait(lock, is_over);
}

bool Group::has_injected_fault() const {
  return std::ranges::any_of(devices_,
                             [](int device) { return load_driver()->has_injected_fault(device); });
}

void Group::remove_communicator() {
  const std::scoped_lock lock(mutex_);
  --communicators_;
}

void Group::abort() {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  changed_.notify_all();
}

// The last rank to arrive does the work of all, so nothing depends on when the others wake.
void Group::finish_round() {
  for (const Collective& part : parts_) {
    if (part.kind != parts_[0].kind || part.count != parts_[0].count) {
      fatal("ranks disagree on the kind or size of a collective");
    }
  }
  // A collective may be in place, so nothing is written until everything is read.
  std::vector<std::vector<bf16>> results(ranks());
  for (size_t rank = 0; rank < ranks(); ++rank) {
    results[rank] = result_for(rank);
  }
  for (size_t rank = 0; rank < ranks(); ++rank) {
    std::ranges::copy(results[rank], parts_[rank].to);
    log_event(rank, "ran", parts_[rank].name(), parts_[rank].count);
  }
  finished_.emplace(parts_[0].kind, parts_[0].count);
  in_flight_ -= ranks();
  arrived_ = 0;
  ++round_;
  changed_.notify_all();
}

std::vector<bf16> Group::result_for(size_t rank) const {
  const size_t count = parts_[rank].count;
  std::vector<bf16> result;
  if (parts_[rank].kind == Collective::Kind::ALL_GATHER) {
    for (const Collective& part : parts_) {
      result.insert(result.end(), part.from, part.from + count);
    }
    return result;
  }
  // Like a ring, it rounds to bf16 after every rank.
  result.resize(count);
  for (const Collective& part : parts_) {
    for (size_t index = 0; index < count; ++index) {
      result[index] =
          to_bf16(from_bf16(result[index]) + from_bf16(part.from[rank * count + index]));
    }
  }
  return result;
}

}  // namespace emulator

// The frame around every exported function: tracing, injected failures and error codes.
#pragma once

#include <string>
#include <utility>

#include "common/report.h"

namespace emulator {

// Thrown to return `status` from the exported function. A caller's mistake has a reason, which is
// printed. What a correct caller can meet, such as a full device, has none.
template <typename Status>
struct Refusal {
  Status status;
  std::string reason;
};

template <typename Status>
[[noreturn]] void refuse(Status status, std::string reason = "") {
  throw Refusal<Status>{status, std::move(reason)};
}

template <typename Status>
void require(bool condition, Status status, const char* reason = "") {
  if (!condition) {
    refuse(status, reason);
  }
}

void trace(const char* symbol);

// Counts the call, and says whether it is the one that CUDA_EMULATOR_FAIL names.
bool is_chosen_to_fail(const char* symbol);

// In all five libraries, success is zero.
template <typename Status, typename Body>
Status status_of(const char* symbol, const Body& body) {
  try {
    body();
    return Status{};
  } catch (const Refusal<Status>& refusal) {
    if (!refusal.reason.empty()) {
      report(format("%s: %s", symbol, refusal.reason.c_str()));
    }
    return refusal.status;
  }
}

// Runs the body of an exported function.
template <typename Status, typename Body>
Status call(const char* symbol, Status injected_failure, const Body& body) {
  trace(symbol);
  return is_chosen_to_fail(symbol) ? injected_failure : status_of<Status>(symbol, body);
}

}  // namespace emulator

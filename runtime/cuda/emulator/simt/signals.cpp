#include "simt/signals.h"

#include <csignal>
#include <mutex>

#include "common/report.h"

namespace emulator {
namespace {

thread_local const FaultScope* innermost = nullptr;
struct sigaction earlier_actions[NSIG];

// It may allocate: these signals come from the faulting instruction itself, never from malloc.
void on_signal(int signal, siginfo_t* info, void* /*context*/) {
  if (innermost == nullptr) {
    // The instruction runs again, and faults into the program's handler.
    sigaction(signal, &earlier_actions[signal], nullptr);
    return;
  }
  std::string cause = "illegal instruction";
  if (signal == SIGFPE) {
    cause = "integer division by zero";
  } else if (signal == SIGSEGV || signal == SIGBUS) {
    cause = innermost->describe_access(static_cast<const char*>(info->si_addr));
  }
  fatal(innermost->describe_work() + ": " + cause);
}

void install_handler() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
    sigaction(signal, &action, &earlier_actions[signal]);
  }
}

}  // namespace

FaultScope::FaultScope(const char* name) : name_(name), outer_(innermost) {
  static std::once_flag installed;
  std::call_once(installed, install_handler);
  innermost = this;
}

FaultScope::~FaultScope() {
  innermost = outer_;
}

std::string FaultScope::describe_work() const {
  return name_;
}

std::string FaultScope::describe_access(const char* address) const {
  return format("illegal address %p: outside every allocation, or freed",
                static_cast<const void*>(address));
}

}  // namespace emulator

// Each test runs in a process of its own, since settings are read at load and faults abort.
#pragma once

#include <source_location>
#include <string>
#include <vector>

namespace tests {

struct Conditions {
  // As in "DEVICES=2", without the common prefix.
  std::vector<std::string> settings = {};
  // What standard error must hold. Without it, that must be empty.
  const char* says = nullptr;
  // The same, but the process must also fail, and print just that one line.
  const char* dies = nullptr;
};

struct Test {
  const char* name;
  void (*run)();
  Conditions conditions;
};

bool add_test(Test test);

// Defines a test. Designated initializers of `Conditions` may follow its name.
#define TEST(name, ...)                                             \
  void name();                                                      \
  const bool name##_added = add_test({#name, name, {__VA_ARGS__}}); \
  void name()

void check(bool condition, std::source_location place = std::source_location::current());

// In all five libraries, success is zero.
inline void ok(int status, std::source_location place = std::source_location::current()) {
  check(status == 0, place);
}

// The contents of the file that a CUDA_EMULATOR_* variable names.
std::string read_setting_file(const char* variable);
void write_setting_file(const char* variable, const std::string& text);

}  // namespace tests

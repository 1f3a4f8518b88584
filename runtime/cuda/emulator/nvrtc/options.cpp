#include "nvrtc/options.h"

#include <nvrtc.h>

#include <string_view>

#include "common/call.h"
#include "common/settings.h"

namespace emulator {
namespace {

constexpr std::string_view ARCHITECTURE_OPTION = "--gpu-architecture=";

struct Architecture {
  int number;
  int first_toolkit;
};

constexpr Architecture ARCHITECTURES[] = {
    {75, 10000},  {80, 11000},  {86, 11010},  {87, 11040},  {89, 11080},  {90, 11080},
    {100, 12080}, {103, 12090}, {110, 13000}, {120, 12080}, {121, 12090},
};

int parse_architecture(std::string_view name) {
  for (const auto [number, first_toolkit] : ARCHITECTURES) {
    if (name == format("sm_%d", number) && settings().toolkit_version >= first_toolkit) {
      return number;
    }
  }
  refuse(NVRTC_ERROR_INVALID_OPTION, "invalid value for --gpu-architecture (-arch)");
}

// These change nothing here: kernels are always C++17, never meet ptxas, and the
// cache here is not the one that the option means.
bool is_inert(std::string_view word) {
  return word == "--std=c++17" || word.starts_with("--ptxas-options=") ||
         word.starts_with("-Xptxas=") || word == "--generate-line-info" || word == "--no-cache";
}

}  // namespace

Options parse_options(std::span<const char* const> words) {
  Options options;
  for (const std::string_view word : words) {
    if (word.starts_with(ARCHITECTURE_OPTION)) {
      options.architecture = parse_architecture(word.substr(ARCHITECTURE_OPTION.size()));
    } else if (word.starts_with("-D") && word != "-D") {
      options.definitions.emplace_back(word);
    } else if (!is_inert(word)) {
      refuse(NVRTC_ERROR_INVALID_OPTION, "unrecognized option " + std::string(word));
    }
  }
  require(options.architecture != 0, NVRTC_ERROR_INVALID_OPTION,
          "a cubin needs --gpu-architecture=sm_XX");
  return options;
}

}  // namespace emulator

#include "nvrtc/rewrite.h"

#include <nvrtc.h>

#include <algorithm>
#include <cctype>
#include <string_view>
#include <utility>
#include <vector>

#include "common/call.h"
#include "common/settings.h"

namespace emulator {
namespace {

constexpr const char* PTX_HEADER = "ptx.cuh";
constexpr size_t NOWHERE = std::string::npos;

void apply_patch(Sources& sources) {
  const std::string& from = settings().patch_from;
  std::string* patched = nullptr;
  size_t matches = 0;
  for (auto& [name, text] : sources) {
    for (size_t at = text.find(from); at != NOWHERE; at = text.find(from, at + 1)) {
      patched = &text;
      ++matches;
    }
  }
  if (matches != 1) {
    refuse(NVRTC_ERROR_COMPILATION,
           format("patch does not apply: `%s` occurs %zu times", from.c_str(), matches));
  }
  patched->replace(patched->find(from), from.size(), settings().patch_to);
}

// The same length of text on one line, with spaces for comments.
std::string flatten(std::string text) {
  for (size_t at = text.find('/'); at != NOWHERE; at = text.find('/', at + 1)) {
    const std::string_view opening = std::string_view(text).substr(at, 2);
    if (opening == "//" || opening == "/*") {
      const std::string_view closing = opening == "//" ? "\n" : "*/";
      const size_t end = text.find(closing, at + opening.size());
      const size_t length = end == NOWHERE ? text.size() - at : end + closing.size() - at;
      text.replace(at, length, length, ' ');
    }
  }
  std::ranges::replace(text, '\n', ' ');
  return text;
}

// Reads a kernel's heading from flattened text, from its __global__ on.
class Heading {
 public:
  Heading(std::string_view file, std::string_view text) : file_(file), rest_(text) {}

  // A declaration of the kernel and its listing, on one line.
  std::string declarations() {
    expect(word() == "__global__" && word() == "void" && word() == "__launch_bounds__");
    const std::string bounds = parenthesised();
    const std::string name = word();
    const std::string parameters = parenthesised();
    return "void " + name + "(" + parameters + "); static emulator::Listing<" + name +
           "> emulator_listing_" + name + "(\"" + name + "\", " + bounds + "); ";
  }

 private:
  void expect(bool condition) const {
    if (!condition) {
      refuse(NVRTC_ERROR_COMPILATION,
             std::string(file_) + ": a kernel must be written as " +
                 "extern \"C\" __global__ void __launch_bounds__(...) name(...)");
    }
  }

  std::string take(size_t length) {
    const std::string taken(rest_.substr(0, length));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string word() {
    take(rest_.find_first_not_of(' '));
    const auto in_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    return take(std::ranges::find_if_not(rest_, in_word) - rest_.begin());
  }

  std::string parenthesised() {
    take(rest_.find_first_not_of(' '));
    expect(take(1) == "(");
    size_t length = 0;
    for (int depth = 1; depth > 0; ++length) {
      expect(length < rest_.size());
      depth += rest_[length] == '(' ? 1 : 0;
      depth -= rest_[length] == ')' ? 1 : 0;
    }
    return take(length).substr(0, length - 1);
  }

  std::string_view file_;
  std::string_view rest_;
};

// The listing goes between the kernel's `extern "C"` and the rest, which then takes its linkage
// from the declaration. There it is under the same #if and in the same namespace as the kernel.
std::string list_kernels(const std::string& file, const std::string& text) {
  constexpr std::string_view MARK = "__global__";
  const std::string flat = flatten(text);
  std::string listed;
  size_t copied = 0;
  for (size_t at = flat.find(MARK); at != NOWHERE; at = flat.find(MARK, at + 1)) {
    listed += text.substr(copied, at - copied);
    listed += Heading(file, std::string_view(flat).substr(at)).declarations();
    copied = at;
  }
  return listed + text.substr(copied);
}

// Whether `text` may include the file, by any path.
bool mentions(const std::string& text, const std::string& file) {
  const std::string name = file.substr(file.rfind('/') + 1);
  return text.find(name + '"') != NOWHERE || text.find(name + '>') != NOWHERE;
}

// Files that the main one never includes are left out, so that a change to them, such as a patch,
// does not miss the cache.
Sources included_by(const std::string& main_name, Sources rest) {
  Sources included;
  std::vector<std::string> pending = {main_name};
  while (!pending.empty()) {
    auto file = rest.extract(pending.back());
    pending.pop_back();
    if (file.empty()) {
      continue;
    }
    for (const auto& [name, text] : rest) {
      if (mentions(file.mapped(), name)) {
        pending.push_back(name);
      }
    }
    included.insert(std::move(file));
  }
  return included;
}

}  // namespace

Sources rewrite(Sources sources, const std::string& main_name) {
  // First, since a patch to the product's ptx.cuh would have no effect and must not seem to apply.
  const bool has_ptx_header = sources.erase(PTX_HEADER) > 0;
  if (!settings().patch_from.empty()) {
    apply_patch(sources);
  }
  for (auto& [name, text] : sources) {
    text = list_kernels(name, text);
  }
  if (has_ptx_header) {
    sources[PTX_HEADER] = "#include <emulator/ptx.cuh>\n";
  }
  return included_by(main_name, std::move(sources));
}

}  // namespace emulator

// NVRTC's exported functions.
#include <nvrtc.h>

#include <cstring>

#include "common/cubin.h"
#include "common/device_headers.h"
#include "common/handles.h"
#include "common/hash.h"
#include "common/settings.h"
#include "nvrtc/compiler.h"
#include "nvrtc/rewrite.h"

using namespace emulator;

namespace {

auto& programs() {
  static auto& programs = *new Handles<nvrtcProgram, Program, NVRTC_ERROR_INVALID_PROGRAM>;
  return programs;
}

void add_source(Program& program, const std::string& name, const char* text) {
  // The name becomes a path in a temporary folder, and an argument of g++.
  require(!name.empty() && name[0] != '/' && name[0] != '-' && name.find("..") == std::string::npos,
          NVRTC_ERROR_INVALID_INPUT, "only plain relative file names are emulated");
  require(text != nullptr, NVRTC_ERROR_INVALID_INPUT, "a source is null");
  require(program.sources.emplace(name, text).second, NVRTC_ERROR_INVALID_INPUT,
          "two sources have the same name");
}

std::string make_cubin(const std::string& object, int architecture) {
  const CubinHeader header = {
      .magic = CubinHeader::MAGIC,
      .device_headers_hash = device_headers_hash(),
      .architecture = architecture,
      .toolkit_version = settings().toolkit_version,
      .object_bytes = object.size(),
      .object_hash = Hash().add(object).value(),
  };
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + object;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  return call(__func__, NVRTC_ERROR_INTERNAL_ERROR, [&] {
    *major = major_version(settings().toolkit_version);
    *minor = minor_version(settings().toolkit_version);
  });
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  trace(__func__);
  switch (result) {
    case NVRTC_SUCCESS:
      return "NVRTC_SUCCESS";
    case NVRTC_ERROR_PROGRAM_CREATION_FAILURE:
      return "NVRTC_ERROR_PROGRAM_CREATION_FAILURE";
    case NVRTC_ERROR_INVALID_INPUT:
      return "NVRTC_ERROR_INVALID_INPUT";
    case NVRTC_ERROR_INVALID_PROGRAM:
      return "NVRTC_ERROR_INVALID_PROGRAM";
    case NVRTC_ERROR_INVALID_OPTION:
      return "NVRTC_ERROR_INVALID_OPTION";
    case NVRTC_ERROR_COMPILATION:
      return "NVRTC_ERROR_COMPILATION";
    case NVRTC_ERROR_INTERNAL_ERROR:
      return "NVRTC_ERROR_INTERNAL_ERROR";
    default:
      return "NVRTC_ERROR unknown";
  }
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* handle, const char* source, const char* name,
                               int header_count, const char* const* headers,
                               const char* const* header_names) {
  return call(__func__, NVRTC_ERROR_PROGRAM_CREATION_FAILURE, [&] {
    const auto program = std::make_shared<Program>();
    program->main_name = name != nullptr && *name != '\0' ? name : "default_program";
    add_source(*program, program->main_name, source);
    for (int index = 0; index < header_count; ++index) {
      add_source(*program, header_names[index], headers[index]);
    }
    *handle = programs().add(program);
  });
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram handle, int count, const char* const* words) {
  return call(__func__, NVRTC_ERROR_COMPILATION, [&] {
    const auto program = programs().get(handle);
    program->log.clear();
    program->cubin.clear();
    try {
      const Options options = parse_options({words, static_cast<size_t>(count)});
      const Sources sources = rewrite(program->sources, program->main_name);
      const std::string object = compile(sources, program->main_name, options);
      program->cubin = make_cubin(object, options.architecture);
    } catch (const Refusal<nvrtcResult>& refusal) {
      // The reason belongs in the log, and not on standard error.
      program->log = "nvrtc: error: " + refusal.reason + "\n";
      refuse(refusal.status);
    }
  });
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram handle, size_t* bytes) {
  return call(__func__, NVRTC_ERROR_INVALID_PROGRAM,
              [&] { *bytes = programs().get(handle)->log.size() + 1; });
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram handle, char* log) {
  return call(__func__, NVRTC_ERROR_INVALID_PROGRAM, [&] {
    const auto program = programs().get(handle);
    std::memcpy(log, program->log.c_str(), program->log.size() + 1);
  });
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram handle, size_t* bytes) {
  return call(__func__, NVRTC_ERROR_INVALID_PROGRAM,
              [&] { *bytes = programs().get(handle)->cubin.size(); });
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram handle, char* cubin) {
  return call(__func__, NVRTC_ERROR_INVALID_PROGRAM, [&] {
    const auto program = programs().get(handle);
    program->cubin.copy(cubin, program->cubin.size());
  });
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* handle) {
  return call(__func__, NVRTC_ERROR_INVALID_PROGRAM, [&] {
    programs().remove(*handle);
    *handle = nullptr;
  });
}

#pragma once

// libFuzzer's entry point, for the one file of a target (*_fuzz.cpp; ci/checks/fuzz runs them).

#include "harness/io/errors.h"
#include "harness/io/process/temporary_folder.h"

namespace twinstep {

/// A reader may refuse its input with an InputError. Any other exception is a finding.
void fuzz(std::string_view bytes);

inline Path fuzz_file(const Path& name, std::string_view bytes) {
  static const TemporaryFolder folder;
  Path path = folder.path() / name;
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

}  // namespace twinstep

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  twinstep::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
} catch (const twinstep::InputError&) {
  return 0;
}

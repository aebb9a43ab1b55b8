#pragma once

#include "harness/io/files.h"

namespace twinstep {

/// Where libraries keep what they fetch and compile, by this process's environment. These may not
/// exist. One that holds the working, the home or the temporary folder is left out, since it has
/// the user's own files too.
struct Caches {
  std::vector<Path> downloads;
  std::vector<Path> compilers;
};
Caches find_caches();

}  // namespace twinstep

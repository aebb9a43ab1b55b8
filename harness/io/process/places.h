#pragma once

// Where the files that come with the program are: beside it once it is installed, and otherwise in
// the checkout that it was built from.

#include "harness/io/files.h"

#include <optional>

namespace twinstep {

Path own_program();

/// Nothing for an installed program.
std::optional<Path> own_checkout();

Path shipped_scenarios();
/// Our package `twinstep`.
Path shipped_recorder();
/// The folders that hold our Python packages, as PYTHONPATH lists them.
std::string shipped_python_path();

}  // namespace twinstep

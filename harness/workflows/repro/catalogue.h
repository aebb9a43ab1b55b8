#pragma once

#include "harness/input/scenario/scenario.h"

namespace twinstep {

/// The file of the built-in bug or probe of this name. A name that ends in .toml is itself a file.
Path bug_file(const std::string& name);

/// A bug's scenario with its fault put in: the fault of its own name, unless it names another.
Scenario load_bug(const Path& file, const std::vector<std::string>& overrides);

/// Every bug, by family. One that the overrides do not suit, such as an overflow under
/// precision=bf16, is marked as not applicable.
std::vector<Scenario> load_all_bugs(const std::vector<std::string>& overrides);

/// Every bug, and then every probe.
std::vector<Scenario> load_catalogue();

}  // namespace twinstep

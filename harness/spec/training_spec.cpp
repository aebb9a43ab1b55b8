#include "harness/spec/training_spec.h"

#include <fnmatch.h>

#include <algorithm>

namespace twinstep {

bool glob_matches(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

double OptimizerSpec::decay_of(const std::string& parameter) const {
  const auto matches = [&](const std::string& glob) { return glob_matches(glob, parameter); };
  return std::ranges::any_of(no_decay, matches) ? 0 : weight_decay;
}

}  // namespace twinstep

#include "harness/spec/optimizer_spec.h"

#include "harness/io/files.h"

#include <algorithm>

namespace twinstep {

double OptimizerSpec::decay_of(const std::string& parameter) const {
  const auto matches = [&](const std::string& glob) { return glob_matches(glob, parameter); };
  return std::ranges::any_of(no_decay, matches) ? 0 : weight_decay;
}

std::vector<std::string> OptimizerSpec::slots() const {
  switch (algorithm) {
    case Algorithm::lamb:
    case Algorithm::adamw:
      return {"m", "v"};
  }
  return {};
}

}  // namespace twinstep

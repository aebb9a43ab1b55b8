#include "harness/spec/optimizer_spec.h"

#include "harness/io/files.h"

#include <algorithm>

namespace twinstep {

double OptimizerSpec::decay_of(const std::string& parameter) const {
  const auto matches = [&](const std::string& glob) { return glob_matches(glob, parameter); };
  return std::ranges::any_of(no_decay, matches) ? 0 : weight_decay;
}

std::vector<std::string> OptimizerSpec::slots(size_t dimensions) const {
  switch (algorithm) {
    case Algorithm::lamb:
    case Algorithm::adamw:
    case Algorithm::adam:
      return {"m", "v"};
    case Algorithm::sgd:
      if (momentum.factor == 0) return {};
      return {"m"};
    case Algorithm::muon:
      return {"m"};
    case Algorithm::adafactor:
      if (dimensions < 2) return {"v"};
      return {"v_row", "v_col"};
  }
  return {};
}

std::vector<int64_t> slot_shape(const std::string& slot, std::vector<int64_t> parameter_shape) {
  if (parameter_shape.size() < 2) return parameter_shape;
  if (slot == "v_row") parameter_shape.end()[-1] = 1;
  if (slot == "v_col") parameter_shape.end()[-2] = 1;
  return parameter_shape;
}

}  // namespace twinstep

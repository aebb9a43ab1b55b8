#pragma once

#include "harness/io/tensor_map.h"

namespace twinstep {

/// Master weights and the optimizer's slots, whole and by name. What was not recorded is absent.
struct OptimizerState {
  TensorMap weights;
  std::map<std::string, TensorMap> slots;  // by OptimizerSpec::slots(), then by parameter

  /// Empty if it was not recorded.
  const TensorMap& slot(const std::string& name) const;
  /// The recorded slots of one parameter.
  TensorMap slots_of(const std::string& parameter) const;
  void set_slots_of(const std::string& parameter, const TensorMap& own);
  /// Takes in the tensors of other parameters.
  void merge(OptimizerState other);

  /// As weights/PARAMETER and SLOT/PARAMETER, and back.
  TensorMap flattened() const;
  static OptimizerState from_flattened(const TensorMap& tensors);
};

}  // namespace twinstep

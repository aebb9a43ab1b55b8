#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace twinstep {

/// Tensors by parameter name.
using TensorMap = std::map<std::string, at::Tensor>;

/// Adds every tensor of `source` to `target` under `prefix` + its name.
void add_with_prefix(TensorMap& target, const std::string& prefix, const TensorMap& source);

/// The tensors whose names begin with `prefix`, without it.
TensorMap with_prefix(const TensorMap& tensors, const std::string& prefix);

/// A copy that shares no memory with `tensors`.
TensorMap copy_as(const TensorMap& tensors, at::ScalarType dtype);

}  // namespace twinstep

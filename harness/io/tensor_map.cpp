#include "harness/io/tensor_map.h"

#include "harness/io/paging.h"

namespace twinstep {

void add_with_prefix(TensorMap& target, const std::string& prefix, const TensorMap& source) {
  for (const auto& [name, tensor] : source) target[prefix + name] = tensor;
}

TensorMap with_prefix(const TensorMap& tensors, const std::string& prefix) {
  TensorMap found;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) found[name.substr(prefix.size())] = tensor;
  }
  return found;
}

TensorMap copy_as(const TensorMap& tensors, at::ScalarType dtype) {
  TensorMap copies;
  for (const auto& [name, tensor] : tensors) {
    copies[name] = tensor.is_cpu() ? lasting_copy(tensor, dtype)
                                   : tensor.to(dtype, /*non_blocking=*/false, /*copy=*/true);
  }
  return copies;
}

}  // namespace twinstep

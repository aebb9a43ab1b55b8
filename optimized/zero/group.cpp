#include "optimized/zero/group.h"

#include <ATen/ops/from_blob.h>

namespace twinstep::optimized {

std::vector<double> Group::sum(std::vector<double> values) {
  if (size_ == 1 || values.empty()) return values;
  const at::Tensor on_host = at::from_blob(values.data(), {std::ssize(values)}, at::kDouble);
  const at::Tensor on_device = backend_.allocate(on_host.numel(), at::kDouble, Place::device);
  on_device.copy_(on_host);
  backend_.compute().wait(all_reduce(on_device));
  on_host.copy_(on_device);
  return values;
}

}  // namespace twinstep::optimized

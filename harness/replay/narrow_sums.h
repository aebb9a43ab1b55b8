#pragma once

#include "harness/io/tensor_map.h"

namespace twinstep {

/// On the CPU, PyTorch sums the gradients of embeddings and of LayerNorm's parameters one token
/// after another in the working precision, which in bf16 loses the late terms of a long
/// micro-batch. This repeats those sums, as if the whole step were one micro-batch.
class NarrowSums {
 public:
  /// Adds terms[t] to row rows[t] of the sum called `name`, in the dtype of `terms`.
  void add(const std::string& name, const at::Tensor& rows, const at::Tensor& terms);

  /// Adds to each of these gradients how far its narrow sum is from the exact one, times `factor`.
  void add_errors_to(TensorMap& gradient, double factor) const;

 private:
  struct Row {
    std::vector<float> narrow;
    std::vector<double> exact;
  };

  std::map<std::string, std::map<int64_t, Row>> sums_;
};

}  // namespace twinstep

#pragma once

#include <ATen/core/Tensor.h>

namespace twinstep::optimized {

/// sum += terms, both flat fp32 on the host. It wakes no other thread: they are busy with backward.
inline void add_on_this_thread(const at::Tensor& sum, const at::Tensor& terms) {
  auto* total = sum.data_ptr<float>();
  const auto* term = terms.const_data_ptr<float>();
  const int64_t size = terms.numel();
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) total[i] += term[i];
}

}  // namespace twinstep::optimized

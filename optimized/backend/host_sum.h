#pragma once

#include <ATen/core/Tensor.h>

namespace twinstep::optimized {

/// sum += terms. It wakes no other thread: they may be busy with backward.
inline void add_on_this_thread(float* sum, const float* terms, int64_t size) {
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) sum[i] += terms[i];
}

inline void add_on_this_thread(const at::Tensor& sum, const at::Tensor& terms) {
  add_on_this_thread(sum.data_ptr<float>(), terms.const_data_ptr<float>(), terms.numel());
}

}  // namespace twinstep::optimized

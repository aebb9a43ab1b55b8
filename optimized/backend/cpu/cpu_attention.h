#pragma once

// Spreads attention over the threads: by branch, by key head, and within a long branch by rows.
// No result depends on the number of threads. Both functions return their multiply-adds.

#include "optimized/backend/kernels.h"

namespace twinstep::optimized {

int64_t cpu_attend(const Attention& attention);
int64_t cpu_attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv);

}  // namespace twinstep::optimized

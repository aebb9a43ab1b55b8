#pragma once

// What the model needs from ZeRO. A bucket is a flat buffer of parameters that are used together.

#include <ATen/core/Tensor.h>

namespace twinstep::optimized {

class WeightStore {
 public:
  virtual ~WeightStore() = default;
  /// Says that `acquire` will follow, so that a gather can start now.
  virtual void prefetch(size_t bucket) = 0;
  /// The bucket in working precision. Gathered weights live as long as the returned tensor.
  virtual at::Tensor acquire(size_t bucket) = 0;
};

class GradientStore {
 public:
  virtual ~GradientStore() = default;
  /// The fp32 buffer that this micro-batch adds the bucket's gradient to.
  virtual at::Tensor open(size_t bucket) = 0;
  /// The micro-batch has nothing more to add: the bucket may be reduced while backward goes on.
  virtual void close(size_t bucket) = 0;
};

}  // namespace twinstep::optimized

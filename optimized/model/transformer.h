#pragma once

#include "harness/spec/training_spec.h"
#include "optimized/model/block.h"
#include "optimized/model/device_batch.h"
#include "optimized/model/rotary_table.h"
#include "optimized/model/stores.h"
#include "optimized/packing/micro_batch.h"

namespace twinstep::optimized {

/// The model on packed rows, without autograd. The residual stream stays in fp32.
class Transformer {
 public:
  Transformer(const TrainingSpec& spec, Backend& backend)
      : Transformer(spec, backend, backend.kernels()) {}
  Transformer(const TrainingSpec& spec, Backend& backend, Kernels& kernels);

  const ModelLayout& layout() const { return layout_; }

  /// Adds the gradient of `loss_factor` times the micro-batch's summed loss to `gradients`, and
  /// returns that sum as an fp64 scalar on the device. Every call asks the stores for the same
  /// buckets in the same order, also for an empty micro-batch, so collectives always match up.
  at::Tensor forward_backward(const MicroBatch& batch, double loss_factor, WeightStore& weights,
                              GradientStore& gradients);

 private:
  void reserve_workspace(int64_t rows);
  at::Tensor embed(const at::Tensor& bucket, const DeviceBatch& batch);
  void embed_backward(const at::Tensor& gradient, const DeviceBatch& batch,
                      const at::Tensor& d_x) const;
  std::vector<RowContext> row_contexts(const MicroBatch& batch, const DeviceBatch& on_device);
  at::Tensor loss_and_backward(const DeviceBatch& batch, const at::Tensor& x, const at::Tensor& d_x,
                               WeightStore& weights, GradientStore& gradients);

  Backend& backend_;
  TrainingSpec spec_;
  const ModelSpec& model_ = spec_.model;
  int64_t reserved_rows_ = -1;
  ModelLayout layout_;
  Layers layers_;
  std::vector<Block> blocks_;
  std::vector<RotaryTable> rotary_tables_;
};

}  // namespace twinstep::optimized

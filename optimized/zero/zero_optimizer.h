#pragma once

#include "harness/spec/trainer.h"
#include "optimized/optimizer/update_rule.h"
#include "optimized/zero/gradient_reducer.h"
#include "optimized/zero/overlapped_update.h"

namespace twinstep::optimized {

/// Where the optimizer's first state comes from. Without `slots`, they start at zero.
struct StateSource {
  WeightSource weights;
  std::function<at::Tensor(const std::string& slot, const Parameter&)> slots;
};

/// Memory for weights, gradients and optimizer state.
struct StateBytes {
  int64_t device = 0;
  int64_t host = 0;

  friend bool operator==(const StateBytes&, const StateBytes&) = default;
};

/// LAMB or AdamW over this rank's shard. Shards cut through tensors, but trust ratios are those of
/// whole tensors: the norms of all the split ones are summed in one small all-reduce.
/// All but the accessors are collective: every rank must make the same calls in the same order.
class ZeroOptimizer {
 public:
  enum class Part : uint8_t { weights, gradient, working_weights };

  ZeroOptimizer(const Partition& partition, const OptimizerSpec& spec, const StateSource& source);
  virtual ~ZeroOptimizer() = default;

  WeightStore& weights();
  GradientReducer& gradients() { return gradients_; }

  /// The norm of the summed gradient, the same on every rank.
  virtual double gradient_norm();
  /// Uses the gradient up. With overlap, most of the work is left for the next forward pass.
  virtual void step(const UpdateRule& rule);
  /// Both are for that work: to begin it early, and to wait for its end. `weights()` and the
  /// gathers do either as they need.
  void start_update();
  void finish_update();

  /// A host copy of the whole tensors of one bucket.
  TensorMap gather(Part part, size_t bucket);
  std::map<std::string, TensorMap> gather_slots(size_t bucket);

  /// Measured from the buffers that are alive now; a shared one counts once.
  StateBytes held_bytes() const;

 protected:
  /// The first pass and the step sizes: of the tensors that this rank shares with others, and of
  /// those that lie wholly in its piece of a bucket.
  virtual void advance_split_tensors(const UpdateRule& rule);
  virtual void advance_whole_tensors(size_t bucket, const UpdateRule& rule);
  /// The second pass. The event: the new working weights are on the device.
  virtual EventPtr apply(size_t bucket);
  /// Sums the squared norms of the split tensors over the shards.
  virtual std::vector<double> sum_split_norms(std::vector<double> squares);

  /// The squares of this rank's shard of the gradient.
  double own_gradient_squares();
  std::vector<double> sum_over_shards(std::vector<double> values);

  const Partition& partition() const { return partition_; }
  WorkingWeights& working_weights() { return working_; }
  StepKernels& kernels() { return kernels_; }
  /// This rank's slices of a bucket, in the order of the plan's.
  std::span<StepSlice> slices_of(size_t bucket) { return pieces_[bucket].slices; }

 private:
  /// This rank's piece of one bucket.
  struct Piece {
    at::Tensor master;
    TensorMap slots;
    std::vector<StepSlice> slices;
    std::vector<double> squares;  // with overlap: of each slice's gradient, summed as it arrives
  };

  Piece load_piece(size_t bucket, const OptimizerSpec& spec, const StateSource& source);
  void sum_squares(size_t bucket);
  TensorMap gather_pieces(size_t bucket, const at::Tensor& own);

  const Partition& partition_;
  StepKernels& kernels_;
  WorkingWeights working_;
  GradientReducer gradients_;
  std::vector<Piece> pieces_;
  std::optional<Uploader> uploader_;
  std::optional<OverlappedUpdate> overlapped_;  // last, so that its worker ends first
};

}  // namespace twinstep::optimized

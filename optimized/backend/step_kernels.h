#pragma once

#include "harness/spec/precision.h"
#include "optimized/backend/step_math.h"

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

namespace twinstep::optimized {

/// Elements [begin, begin + count) of a slice.
StepSlice part_of(const StepSlice& slice, int64_t begin, int64_t count, Precision working);

/// The passes of StepKernels over a fixed list of slices, where the list, the norms and the trust
/// ratios all stay on the device. No call waits for it.
class ResidentStep {
 public:
  virtual ~ResidentStep() = default;

  /// [1] in fp64
  virtual at::Tensor gradient_squares() = 0;
  /// [slices, 2] in fp64: the SquaredNorms, which `apply` reads as they then are.
  virtual at::Tensor advance_moments(const StepCoefficients& coefficients) = 0;
  virtual void apply(const TrustRule& trust) = 0;
};

/// LAMB in two passes over memory, each over many tensors at once. The trust ratio needs the norms
/// of whole tensors, so it comes between them. AdamW is the same with a ratio of 1.
///
/// Slices are cut into chunks of a fixed size, whose sums are added in order. So no result depends
/// on how many threads there are, or on which of them took a chunk.
class StepKernels {
 public:
  explicit StepKernels(int64_t chunk_size) : chunk_size_(chunk_size) {}
  virtual ~StepKernels() = default;

  /// The sum of squares of the slices' gradients.
  double gradient_squares(std::span<const StepSlice> slices);
  /// The first pass: updates m and v, replaces the gradient by u, and returns the squared norms.
  std::vector<SquaredNorms> advance_moments(std::span<const StepSlice> slices,
                                            const StepCoefficients& coefficients);
  /// The second pass: updates w.
  void apply(std::span<const StepSlice> slices, Precision working);

  virtual bool can_be_resident() const { return false; }
  /// Null unless it can. Slices may be empty.
  virtual std::unique_ptr<ResidentStep> make_resident(std::span<const StepSlice>, Precision) {
    return nullptr;
  }

 protected:
  struct Chunks {
    std::vector<StepSlice> chunks;
    std::vector<int> slice_of_chunk;
  };
  Chunks cut(std::span<const StepSlice> slices, Precision working) const;

 private:
  /// One pass over one or more chunks. Unless it is `apply`, it leaves chunk i's sums in sums[i].
  virtual void run(Pass pass, std::span<const StepSlice> chunks,
                   const StepCoefficients& coefficients, Precision working,
                   std::span<SquaredNorms> sums) = 0;

  std::vector<SquaredNorms> run_in_chunks(Pass pass, std::span<const StepSlice> slices,
                                          const StepCoefficients& coefficients, Precision working);

  int64_t chunk_size_;
};

}  // namespace twinstep::optimized

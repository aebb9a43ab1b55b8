#pragma once

#include "harness/spec/training_spec.h"
#include "optimized/backend/backend.h"

#include <random>

namespace twinstep::testing {

/// Gives a back end's kernels random operands, and holds their results against the truth in fp64.
/// Each operand lies between guards of NaN, which show a write beside it, and a read that is used.
class Trial {
 public:
  Trial(optimized::Backend& backend, const TrainingSpec& spec);

  /// Names what follows, whose operands start `misalignment` elements after an aligned address.
  void begin(std::string name, int64_t misalignment = 0);

  /// A copy of host `values` on the device, with rows `stride` elements apart if that is given.
  at::Tensor place(const at::Tensor& values, at::ScalarType dtype, int64_t stride = 0);
  /// Normally distributed, on the host in fp64.
  at::Tensor normal(at::IntArrayRef shape);
  at::Tensor random(at::IntArrayRef shape, at::ScalarType dtype) {
    return place(normal(shape), dtype);
  }
  /// Full of NaN, for a result.
  at::Tensor blank(at::IntArrayRef shape, at::ScalarType dtype, int64_t stride = 0);
  std::vector<int64_t> indices(int64_t count, int64_t limit);

  /// Each element may be off by a rounding to its dtype, by a few in fp32, and by `slack`.
  void expect(const std::string& what, const at::Tensor& result, const at::Tensor& truth,
              double slack = kSlack);
  /// A line for each result that was wrong, and for each guard that was written to.
  std::string problems();
  /// Of the bits of all results.
  size_t digest() const { return digest_; }

  /// For sums of a few terms near 1, in fp32.
  static constexpr double kSlack = 1e-5;

  optimized::Backend& backend;
  optimized::Kernels& kernels;
  const Precision precision;
  const at::ScalarType working;
  const at::ScalarType activations;
  /// The relative error of rounding to the working precision.
  const double roundoff;

 private:
  struct Guarded {
    at::Tensor buffer;
    at::Tensor operand;
  };

  void check_guards();

  std::mt19937_64 random_{1};
  std::string name_;
  int64_t misalignment_ = 0;
  std::vector<Guarded> placed_;
  std::string problems_;
  size_t digest_ = 0;
};

/// A copy on the host in fp64. Undefined stays so.
at::Tensor exact(const at::Tensor& tensor);

}  // namespace twinstep::testing

// All of the CUDA back end that can run without a GPU, run on the CPU under the judge: the ATen
// kernels, the arguments for cuBLAS, and the optimizer kernels' arithmetic.

#include "optimized/backend/torch_kernels.h"

#include "harness/testing/thread_ranks.h"
#include "optimized/backend/blas_call.h"
#include "optimized/backend/cpu/cpu_backend.h"
#include "optimized/backend/cpu/plain_kernels.h"

#include <ATen/ops/from_blob.h>

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

// op(x) as [rows, columns], by BLAS's own definition.
at::Tensor column_major(const BlasOperand& x, int rows, int columns, at::ScalarType dtype) {
  EXPECT_GE(x.leading_dimension, x.transposed ? columns : rows);
  const int64_t leading = x.leading_dimension;
  return at::from_blob(const_cast<void*>(x.data), {rows, columns},
                       {x.transposed ? leading : 1, x.transposed ? 1 : leading}, dtype);
}

class BlasKernels final : public PlainKernels {
 public:
  BlasKernels() : PlainKernels(MatmulLibrary::libtorch) {}

  void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
              bool accumulate) override {
    tally(FlopCount(out.numel()) * a_w.size(1));
    if (!accumulate) out.zero_();
    if (a_w.numel() == 0 || b_w.numel() == 0) return;
    const BlasCall call = blas_call_for(out, a_w, b_w);
    const at::Tensor a = column_major(call.a, call.m, call.k, a_w.scalar_type()).to(at::kFloat);
    const at::Tensor b = column_major(call.b, call.k, call.n, b_w.scalar_type()).to(at::kFloat);
    column_major({call.c, false, call.c_leading_dimension}, call.m, call.n, at::kFloat)
        .add_(a.mm(b));
  }
};

class ElementwiseStepKernels final : public StepKernels {
 public:
  ElementwiseStepKernels() : StepKernels(/*chunk_size=*/100) {}

 private:
  void run(Pass pass, std::span<const StepSlice> chunks, const StepCoefficients& coefficients,
           Precision working, std::span<SquaredNorms> sums) override {
    const std::array by_precision{step_element<float>, step_element<at::BFloat16>,
                                  step_element<at::Half>};
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
      for (int64_t i = 0; i < chunks[chunk].size; ++i) {
        by_precision.at(static_cast<size_t>(working))(pass, chunks[chunk], i, coefficients,
                                                      sums[chunk]);
      }
    }
  }
};

class CudaLikeBackend final : public CpuBackend {
 public:
  Kernels& kernels() override { return kernels_; }
  StepKernels& step_kernels(Place) override { return step_kernels_; }

 private:
  BlasKernels kernels_;
  ElementwiseStepKernels step_kernels_;
};

TEST(TorchKernels, PassTheJudge) {
  const ThreadRanks::Parts parts{
      .backend = [](int) { return std::make_unique<CudaLikeBackend>(); }};
  const std::vector<std::string> families = trained_families();
  for (int i = 0; i < 16; ++i) {
    TrainingSpec spec =
        small_training(families[i % families.size()], static_cast<Precision>(i % 3));
    spec.objective = {.label_smoothing = i % 2 * 0.1, .z_loss = i % 5 * 0.01};
    spec.recompute = i >= 6;
    spec.optimizer.variant = static_cast<LambVariant>(i / 4);
    spec.zero = {.ranks = i < 6 ? 1 : 3, .stage = i % 4};
    // The last step has one document, so that ranks are idle.
    EXPECT_EQ(judge_optimized(spec, DocumentList(random_documents(15, 40, 53, i)), parts), "") << i;
  }
}

}  // namespace
}  // namespace twinstep::optimized

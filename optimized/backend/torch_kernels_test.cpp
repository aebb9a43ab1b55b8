// All of the CUDA back end that can run without a GPU, run on the CPU under the judge: the ATen
// kernels, the arguments for cuBLAS, and the optimizer kernels' arithmetic.

#include "optimized/backend/torch_kernels.h"

#include "harness/testing/thread_ranks.h"
#include "optimized/backend/blas_call.h"
#include "optimized/backend/cpu/cpu_backend.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scaled_dot_product_attention.h>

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

class HostTorchKernels final : public TorchKernels {
 public:
  void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
              bool accumulate) override {
    if (!accumulate) out.zero_();
    if (a_w.numel() == 0 || b_w.numel() == 0) return;
    const BlasCall call = blas_call_for(out, a_w, b_w);
    const at::Tensor a = column_major(call.a, call.m, call.k, a_w.scalar_type()).to(at::kFloat);
    const at::Tensor b = column_major(call.b, call.k, call.n, b_w.scalar_type()).to(at::kFloat);
    column_major({call.c, false, call.c_leading_dimension}, call.m, call.n, at::kFloat)
        .add_(a.mm(b));
  }
  std::string matmul_library(at::ScalarType) const override { return "test"; }

 private:
  at::Tensor fused_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                             std::span<const int64_t> bounds, double scale) override {
    EXPECT_TRUE(q.size(2) % 8 == 0 && k.sizes() == q.sizes() && v.is_contiguous());
    std::vector<at::Tensor> documents;
    for (size_t i = 1; i < bounds.size(); ++i) {
      const auto own = [&](const at::Tensor& x) {
        return x.slice(0, bounds[i - 1], bounds[i]).transpose(0, 1).unsqueeze(0);
      };
      documents.push_back(at::scaled_dot_product_attention(own(q), own(k), own(v), {}, 0,
                                                           /*is_causal=*/true, scale)[0]
                              .transpose(0, 1));
    }
    return at::cat(documents);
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
  HostTorchKernels kernels_;
  ElementwiseStepKernels step_kernels_;
};

TEST(TorchKernels, PassTheJudge) {
  const ThreadRanks::Parts parts{
      .backend = [](int) { return std::make_unique<CudaLikeBackend>(); }};
  for (int i = 0; i < 12; ++i) {
    TrainingSpec spec = small_training(static_cast<Family>(i % 2), static_cast<Precision>(i % 3));
    spec.recompute = i >= 6;
    spec.optimizer.variant = static_cast<LambVariant>(i / 3);
    spec.zero = {.ranks = i < 6 ? 1 : 3, .stage = i % 4};
    // The last step has one document, so that ranks are idle.
    EXPECT_EQ(judge_optimized(spec, DocumentList(random_documents(15, 40, 53, i)), parts), "") << i;
  }
}

}  // namespace
}  // namespace twinstep::optimized

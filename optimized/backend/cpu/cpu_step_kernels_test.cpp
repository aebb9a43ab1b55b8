#include "optimized/backend/cpu/cpu_step_kernels.h"

#include "harness/testing/thread_ranks.h"
#include "optimized/optimizer/update_rule.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

constexpr int64_t kGuard = 20;  // elements on both sides of a slice, which must not change

struct Buffers {
  Buffers(int64_t first, int64_t size, Precision precision, uint64_t seed)
      : first(first), size(size) {
    const at::Generator generator = at::detail::createCPUGenerator(seed);
    state = at::randn({4, first + size + kGuard}, generator);  // w, m, v, gradient
    state[2].square_();
    working = at::full({first + size + kGuard}, 7, dtype_of(precision));
  }

  StepSlice slice(float decay, float step_size) const {
    const auto row = [&](int64_t i) { return state[i].data_ptr<float>() + first; };
    return {row(0), row(1), row(2), row(3), inside(working).data_ptr(), size, decay, step_size};
  }
  at::Tensor inside(const at::Tensor& tensor) const { return tensor.narrow(-1, first, size); }

  int64_t first;
  int64_t size;
  at::Tensor state;
  at::Tensor working;
};

// The formulas of StepCoefficients in fp64, an element at a time. `state` is [4, size].
SquaredNorms scalar_twin(const at::Tensor& state, const StepCoefficients& c, double decay,
                         double step_size) {
  SquaredNorms norms;
  auto x = state.accessor<double, 2>();
  for (int64_t i = 0; i < x.size(1); ++i) {
    const double g = x[3][i] * c.gradient_scale;
    x[1][i] = c.beta1 * x[1][i] + c.m_rate * g;
    x[2][i] = c.beta2 * x[2][i] + c.v_rate * g * g;
    const double u =
        c.m_scale * x[1][i] / (std::sqrt(c.v_scale * x[2][i]) + c.eps) + decay * x[0][i];
    norms.w += x[0][i] * x[0][i];
    norms.u += u * u;
    x[0][i] -= step_size * u;
    x[3][i] = u;
  }
  return norms;
}

void expect_agreement(int64_t size, int64_t misalignment, Precision precision, uint64_t seed) {
  SCOPED_TRACE(fmt::format("size {} at {} in {}", size, misalignment, name_of(precision)));
  const OptimizerSpec spec{.variant = static_cast<LambVariant>(seed % 4)};
  const StepCoefficients c =
      UpdateRule(spec, static_cast<int64_t>(1 + seed % 5), 1, 0.37, 1).coefficients();
  const Buffers buffers(kGuard + misalignment, size, precision, seed);
  const std::array slices{buffers.slice(seed % 2 == 0 ? 0.125F : 0, 0.25F)};
  at::Tensor expected = buffers.state.to(at::kDouble);
  const auto gradient_squares = buffers.inside(expected[3]).square().sum().item<double>();
  const SquaredNorms expected_norms =
      scalar_twin(buffers.inside(expected), c, slices[0].decay, slices[0].step_size);

  CpuStepKernels kernels;
  EXPECT_NEAR(kernels.gradient_squares(slices), gradient_squares, 1e-12 * gradient_squares);
  const SquaredNorms norms = kernels.advance_moments(slices, c)[0];
  kernels.apply(slices, precision);
  EXPECT_NEAR(norms.w, expected_norms.w, 1e-12 * expected_norms.w);
  EXPECT_NEAR(norms.u, expected_norms.u, 2e-6 * (expected_norms.u + 1));
  EXPECT_TRUE(buffers.state.to(at::kDouble).allclose(expected, 2e-6, 2e-6));

  const at::Tensor rounded = at::full(buffers.working.sizes(), 7, buffers.working.options());
  buffers.inside(rounded).copy_(buffers.inside(buffers.state[0]));
  EXPECT_TRUE(buffers.working.equal(rounded));
}

TEST(LambKernel, AgreesWithItsScalarTwinOnEveryTargetLengthAndAlignment) {
  for_each_simd_target([] {
    std::mt19937_64 random(1);
    for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
      for (int64_t size = 0; size <= 50; ++size)
        expect_agreement(size, pick(random, 0, 15), precision, random());
      expect_agreement(100'003, 1, precision, random());
    }
  });
}

// The judge holds working weights to the bit, and fp16 loss scaling needs infinities.
TEST(LambKernel, RoundsTiesSubnormalsAndOverflowsAsLibTorchDoes) {
  for_each_simd_target([] {
    for (const Precision precision : {Precision::bf16, Precision::fp16}) {
      const std::vector<float> edges{0x1.01p0F,  0x1.03p0F,     0x1.002p0F, 0x1.006p0F, 0x1p-25F,
                                     0x1.8p-24F, 0x1.0008p-25F, 3e-6F,      65519,      65520,
                                     -1e6F,      1e30F,         0};
      const Buffers buffers(0, std::ssize(edges), precision, 1);
      std::ranges::copy(edges, buffers.state.data_ptr<float>());
      const std::array slices{buffers.slice(0, 0)};
      CpuStepKernels().apply(slices, precision);
      EXPECT_TRUE(buffers.inside(buffers.working)
                      .equal(buffers.inside(buffers.state[0]).to(dtype_of(precision))))
          << buffers.inside(buffers.working);
    }
  });
}

TEST(LambKernel, GivesTheSameBitsOnAnyNumberOfThreads) {
  const int usual = at::get_num_threads();
  std::vector<double> norms;
  for (const int threads : {1, 3}) {
    at::set_num_threads(threads);
    const Buffers buffers(0, 300'001, Precision::fp32, 1);
    const std::array slices{buffers.slice(0.1F, 0)};
    norms.push_back(
        CpuStepKernels().advance_moments(slices, UpdateRule({}, 1, 1, 1, 1).coefficients())[0].u);
  }
  at::set_num_threads(usual);
  EXPECT_EQ(norms[0], norms[1]);
}

}  // namespace
}  // namespace twinstep::optimized

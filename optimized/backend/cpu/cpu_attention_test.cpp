#include "optimized/backend/cpu/cpu_attention.h"

#include "harness/testing/thread_ranks.h"
#include "optimized/backend/torch_kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>

namespace twinstep::optimized {
namespace {

// Windows that end within a task, at its edge and some tasks on.
TEST(CpuAttention, LongDocumentsAreRightAndGiveTheSameBitsOnAnyNumberOfThreads) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const HeadShape shape{.heads = 2, .kv_heads = 1, .head_dim = 17};
  // Two documents, then a tree whose forks lie within tasks, at their edges and at a branch's end.
  const std::vector<int64_t> bounds{0, 1201, 1586, 2400, 2450, 2900, 2901, 3000};
  const std::vector<Branch> branches =
      branches_of(bounds, std::vector<int64_t>{0, 0, 0, 814, 768, 1200, 5});
  const auto random = [&](int64_t width) {
    return at::randn({bounds.back(), width}, generator).to(at::kBFloat16).to(at::kFloat);
  };
  const at::Tensor qkv = random(shape.qkv_width());
  const at::Tensor d_output = random(shape.query_width());
  const int threads = at::get_num_threads();
  for (const int64_t window : {2, 100, 384, 385, 800, 5000}) {
    const at::Tensor leaf = qkv.to(at::kDouble).requires_grad_();
    HeadViews heads = shape.views_of(leaf);
    for (at::Tensor& each : heads) each = each.expand({-1, shape.heads, -1});
    const at::Tensor truth = attend_by_branch(heads, branches, window, 0.25).flatten(1);
    truth.backward(d_output.to(at::kDouble));

    for (const auto& [working, slack] : {std::pair{at::kFloat, 2e-5}, {at::kBFloat16, 2e-2}}) {
      const Attention attention{.shape = shape,
                                .scale = 0.25,
                                .window = window,
                                .branches = branches,
                                .working = working,
                                .qkv = qkv,
                                .output = d_output.clone(),
                                .log_sums = qkv.new_empty({shape.heads, bounds.back()})};
      std::vector<at::Tensor> gradients;
      for (const int count : {1, 2, 5}) {
        SCOPED_TRACE(fmt::format("window {}, {} threads", window, count));
        at::set_num_threads(count);
        cpu_attend(attention);
        cpu_attend_backward(attention, d_output, gradients.emplace_back(qkv * NAN));
        EXPECT_TRUE(attention.output.to(at::kDouble).allclose(truth, slack, slack));
        EXPECT_TRUE(gradients.back().to(at::kDouble).allclose(leaf.grad(), slack, slack));
        EXPECT_TRUE(gradients.back().equal(gradients[0]));
      }
    }
  }
  at::set_num_threads(threads);
}

// As in a document of one repeated token, where the judge allows for no noise of 16 bits.
TEST(CpuAttention, EqualValuesGiveQueriesAndKeysNoGradientInBf16) {
  const at::Generator generator = at::detail::createCPUGenerator(2);
  const HeadShape shape{.heads = 1, .kv_heads = 1, .head_dim = 64};
  const std::vector<Branch> branches{{.end = 100}};
  const at::Tensor qkv = at::randn({100, shape.qkv_width()}, generator);
  qkv.narrow(1, 128, 64).copy_(at::randn({64}, generator));
  const Attention attention{.shape = shape,
                            .scale = 0.125,
                            .branches = branches,
                            .working = at::kBFloat16,
                            .qkv = qkv,
                            .output = qkv.new_empty({100, 64}),
                            .log_sums = qkv.new_empty({1, 100})};
  const at::Tensor d_qkv = qkv * NAN;
  cpu_attend(attention);
  cpu_attend_backward(attention, at::randn({100, 64}, generator), d_qkv);
  EXPECT_LT(d_qkv.narrow(1, 0, 128).norm().item<double>(), 2e-6 * d_qkv.norm().item<double>());
}

}  // namespace
}  // namespace twinstep::optimized

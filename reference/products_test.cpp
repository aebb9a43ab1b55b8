#include "reference/products.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

namespace twinstep::reference {
namespace {

TEST(ReferenceProducts, AreLibTorchsInEveryLayoutWithTheirGradients) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  using Layout = at::Tensor (*)(const at::Tensor&);
  const std::array<Layout, 4> layouts{
      [](const at::Tensor& x) { return x; },
      [](const at::Tensor& x) { return x.mT().contiguous().mT(); },
      [](const at::Tensor& x) { return x.repeat_interleave(2, -1).slice(-1, 0, {}, 2); },
      [](const at::Tensor& x) { return x.narrow(-2, 0, 1).expand_as(x); }};
  for (const auto& [dtype, slack] : {std::pair{at::kFloat, 1e-3}, {at::kDouble, 1e-11}}) {
    for (size_t turn = 0; turn < 16; ++turn) {
      const auto random = [&](int64_t rows, int64_t columns) {
        const at::Tensor stack = at::randn({2, rows, columns}, generator, dtype);
        return turn % 3 == 0 ? stack : stack[0];
      };
      const at::Tensor a = layouts[turn % 4](random(131, 97)).detach().requires_grad_();
      const at::Tensor b = layouts[turn / 4](random(97, 113)).detach().requires_grad_();
      const at::Tensor d = random(131, 113);
      const at::Tensor c = matrix_product(a, b);
      c.backward(d);
      EXPECT_TRUE(c.allclose(a.matmul(b), 0, slack)) << turn;
      EXPECT_TRUE(a.grad().allclose(d.matmul(b.mT()), 0, slack)) << turn;
      EXPECT_TRUE(b.grad().allclose(a.mT().matmul(d), 0, slack)) << turn;
    }
  }
}

}  // namespace
}  // namespace twinstep::reference

#include "harness/judge/stages/excerpt.h"

#include <ATen/TensorOperators.h>

namespace twinstep {

void add_excerpt(Comparison& comparison, const at::Tensor& found, const at::Tensor& truth) {
  constexpr int64_t kElements = 8;
  if (comparison.passes()) return;
  const at::Tensor actual = found.flatten().to(at::kCPU, at::kDouble);
  const at::Tensor expected = truth.flatten().to(at::kCPU, at::kDouble);
  const at::Tensor worst =
      std::get<1>((actual - expected).abs().topk(std::min(kElements, actual.numel())));
  for (int64_t i = 0; i < worst.numel(); ++i) {
    const auto index = worst[i].item<int64_t>();
    comparison.excerpt.push_back(
        {index, expected[index].item<double>(), actual[index].item<double>()});
  }
}

}  // namespace twinstep

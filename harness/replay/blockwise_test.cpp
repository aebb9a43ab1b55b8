#include "harness/replay/blockwise.h"

#include "harness/io/paging.h"
#include "harness/judge/noise/allowance.h"
#include "harness/testing/fixtures.h"
#include "reference/optimizers/optimizer.h"

namespace twinstep {
namespace {

using namespace testing;

// Some tens of scores and logits at once, and most tensors in files.
TEST(Blockwise, GivesTheTextbooksGradientInEveryFamily) {
  const Paging paging(/*budget=*/1 << 20);
  const std::vector<Document> documents = random_documents(5, 40, 53);
  for (const std::string& family : trained_families()) {
    SCOPED_TRACE(family);
    const ModelSpec model = small_model(family);
    const TensorMap weights = random_weights(model);
    const ObjectiveSpec objective{.weighting = Weighting::sequence, .label_smoothing = 0.1};
    const auto whole = reference::loss_and_gradient(model, weights, documents, objective, {});
    for (const bool fused : {false, true}) {
      const auto found = gradient_by_blocks(model, weights, documents, objective, {.fused = fused},
                                            /*loss_scale=*/8, /*at_once=*/fused ? 900 : 400);
      EXPECT_LT(distance(found.gradient, whole.gradient),
                1e-12 * reference::global_norm(whole.gradient));
      EXPECT_LT(distance(found.loss_terms, whole.loss_terms), 1e-12);
      EXPECT_EQ(found.needed_flops, whole.needed_flops);
    }
    int64_t terms = 0;
    const reference::Arithmetic as_for_noise{
        .dtype = at::kFloat,
        .round_operand = [](const at::Tensor& x) { return x.to(at::kHalf).to(at::kFloat); },
        .observe_terms = [&](const auto&, const auto& rows,
                             const auto&) { terms += rows.numel(); }};
    const auto noisy =
        gradient_by_blocks(model, weights, documents, objective, as_for_noise, 1024, 400);
    EXPECT_GT(terms, 0);
    EXPECT_LT(distance(noisy.gradient, whole.gradient),
              0.05 * reference::global_norm(whole.gradient));
  }
}

}  // namespace
}  // namespace twinstep

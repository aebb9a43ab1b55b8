#include "reference/gradient.h"

#include "harness/testing/fixtures.h"

#include <ATen/TensorOperators.h>

namespace twinstep::reference {
namespace {

using namespace twinstep::testing;

double largest_difference(const TensorMap& a, const TensorMap& b) {
  double largest = 0;
  for (const auto& [name, tensor] : a) {
    largest = std::max(largest, (tensor - b.at(name)).abs().max().item<double>());
  }
  return largest;
}

TEST(ReferenceGradient, MatchesFiniteDifferencesForEveryTensor) {
  for (const std::string& family : trained_families()) {
    for (const bool variant : {false, true}) {
      ModelSpec model = small_model(family);
      model.tied_head = variant;
      model.padding_token.reset();  // its row's gradient is cut on purpose
      for (LayerSpec& layer : model.layers) layer.attention.out_bias = layer.mlp.bias = variant;
      const ObjectiveSpec objective =
          variant ? ObjectiveSpec{Weighting::sequence, 0.1, 0.01} : ObjectiveSpec{};
      const auto documents = random_documents(3, 12, model.vocab_size);
      const TensorMap weights = copy_as(random_weights(model), at::kDouble);
      const TensorMap directions = copy_as(random_weights(model, 2), at::kDouble);
      const TensorMap gradient =
          loss_and_gradient(model, weights, documents, objective, {}).gradient;

      for (const Parameter& parameter : parameters_of(model)) {
        const std::string& name = parameter.name;
        const auto loss_at = [&](double distance) {
          TensorMap moved = weights;
          moved[name] = weights.at(name) + distance * directions.at(name);
          return loss_and_gradient(model, moved, documents, objective, {}).loss;
        };
        // Central differences are off by h^2 times the third derivative, plus 1e-16 / h.
        constexpr double kH = 1e-5;
        const auto slope = (gradient.at(name) * directions.at(name)).sum().item<double>();
        EXPECT_NEAR((loss_at(kH) - loss_at(-kH)) / (2 * kH), slope, 1e-8) << name;
      }
    }
  }
}

TEST(ReferenceGradient, WeightsTokensOrDocuments) {
  const ModelSpec model = small_model("llama");
  const TensorMap weights = random_weights(model);
  const Document one_target{{1, 2}, {1, 2}};
  const Document three_targets{{3, 4, 5, 6, 7}, {3, kIgnoredLabel, 5, 6, 7}};
  const Document no_target{{8}, {8}};
  const auto loss = [&](const std::vector<Document>& documents, Weighting weighting) {
    return loss_and_gradient(model, weights, documents, {weighting}, {}).loss;
  };
  const double a = loss({one_target}, Weighting::token);
  const double b = loss({three_targets}, Weighting::token);
  EXPECT_NEAR(loss({one_target, three_targets, no_target}, Weighting::token), (a + 3 * b) / 4,
              1e-12);
  EXPECT_NEAR(loss({one_target, three_targets, no_target}, Weighting::sequence), (a + b) / 2,
              1e-12);
}

TEST(ReferenceGradient, FusedAttentionAndLossScalingComputeTheSame) {
  const ModelSpec model = small_model("llama");
  const auto documents = random_documents(3, 20, model.vocab_size);
  const TensorMap weights = random_weights(model);
  const auto plain = loss_and_gradient(model, weights, documents, {}, {});
  const auto fused = loss_and_gradient(model, weights, documents, {}, {.fused = true}, 1024);
  EXPECT_LT(largest_difference(plain.gradient, fused.gradient), 1e-13);
}

TEST(ReferenceGradient, ThePaddingTokensRowGetsNothingFromLookups) {
  ModelSpec model = small_model("llama");
  model.padding_token = 2;
  const auto found =
      loss_and_gradient(model, random_weights(model), {{{1, 2, 3}, {1, 2, 3}}}, {}, {});
  const at::Tensor& table = found.gradient.at("model.embed_tokens.weight");
  EXPECT_GT(table[1].count_nonzero().item<int64_t>(), 0);
  EXPECT_EQ(table[2].count_nonzero().item<int64_t>(), 0);
}

}  // namespace
}  // namespace twinstep::reference

// The stages `loss` and `gradient` of a sampled step. The modules and the loss are judged by their
// measures, so what is left is that the passes add up to the gradient.

#include "harness/judge/judge.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/exact.h"

#include <ATen/ops/full.h>

namespace twinstep {

Comparisons Judge::judge_sampled_gradient(Step& step, const Sample& sample) {
  if (auto failure = find_unusable_gradient(step.record)) return {*failure};
  std::vector<Parameter> sketched;
  for (const auto& [name, sketch] : sample.gradient)
    sketched.push_back({name, sketch.sizes().vec(), {}});
  if (auto failure = find_unusable(Stage::gradient, "values", sketched, sample.gradient))
    return {*failure};

  // Sketches are linear, so whatever is said of a gradient's factors holds for them.
  StepRecord record = step.record;
  record.gradient = sample.gradient;
  const bool is_changed = distance(sample.raw_gradient, sample.gradient) > 0;
  record.observed.raw_gradient = is_changed ? sample.raw_gradient : TensorMap{};
  record.summing = {};
  Step whole{.record = record, .changes = step.changes};

  SumNoise noise{.tensors = sample.noise};
  for (const LossTerm& term : record.observed.terms)
    noise.weights = std::max(noise.weights, term.roundoff);
  for (const auto& [name, elements] : step.record.gradient)
    noise.roundoff = std::max(noise.roundoff, chain_roundoff(elements.scalar_type()));
  if (record.observed.objective == Oracle::own) noise.weights = 0;  // they are taken as they came
  StoredReplayer sum({{at::full({1}, sample.loss.value_or(0), at::kDouble), sample.sum}});
  GradientCheck check(subject_, sum, noise);

  coverage_.use({.model = record.observed.model, .objective = record.observed.objective});
  coverage_.see_sample(sample, step.record.gradient);
  if (record.observed.objective == Oracle::own) lacking(Stage::loss, "", "it is taken as written");
  double share = 1;
  Comparisons comparisons = compare_changed(whole, check, share);
  return all_pass(comparisons) && sample.loss ? with_loss(record, check, share, comparisons)
                                              : comparisons;
}

}  // namespace twinstep

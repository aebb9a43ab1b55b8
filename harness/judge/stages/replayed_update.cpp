#include "harness/judge/stages/replayed_update.h"

#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/update_check.h"
#include "harness/judge/stages/weight_change.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

namespace twinstep {
namespace {

std::string length_hint(const at::Tensor& change, const at::Tensor& truth, const char* whose) {
  const double size = reference::l2_norm(truth);
  const double length = reference::l2_norm(change);
  if (length == 0) return fmt::format("it stays as it is, and {} step moves it", whose);
  if (size == 0) return fmt::format("it moves, and {} step leaves it as it is", whose);
  return fmt::format("the step is {:.4g} times as long as {}, at a cosine of {:.4f} to it",
                     length / size, whose, inner_product(change, truth) / (size * length));
}

}  // namespace

Comparisons compare_replayed_update(const Subject& subject, const StepRecord& record,
                                    const TensorMap& weights, Replayer& replayer) {
  std::vector<TensorMap> runs;
  for (size_t run = 0; run <= replayer.samples(Link::update).at_hand; ++run)
    runs.push_back(replayer.replay(Link::update, run).tensors);
  // Beside an update by hand, base steps with its own gradient, whose noise may lie along it.
  const bool may_have_own_gradient = record.base && !record.base->gradient_excuse.empty();
  Comparisons all;
  for (const auto& [name, before] : weights) {
    const at::Tensor truth = runs[0].at(name).to(at::kDouble);
    const TensorMap& noisiest = *std::ranges::max_element(runs, {}, [&](const TensorMap& run) {
      const double noise = distance(run.at(name), truth);
      return std::isnan(noise) ? INFINITY : noise;
    });
    const at::Tensor& after = record.after.weights.at(name);
    const ParameterGroup group = record.group_of(name, subject.optimizer);
    const bool known = subject.knows_optimizer && !group.unknown;
    // The two may hold their constants in different formats, and sum their norms differently.
    const double constants = known ? beta_error(group.optimizer) : 0;
    const double size = reference::l2_norm(truth);
    const double of_gradient =
        may_have_own_gradient && size > 0
            ? std::max(kNoiseMultiple * distance(noisiest.at(name), truth) / size,
                       unit_roundoff(dtype_of(subject.precision)))
            : 0;
    Comparisons own = compare_change(
        {.name = name,
         .before = before,
         .after = after,
         .truth = truth,
         .noisy = noisiest.at(name),
         .separate_decay = known ? group.optimizer.lr * group.optimizer.decay_of(name) : 0,
         .element_error = chain_roundoff(after.scalar_type()) + constants,
         .scalar_error =
             constants + of_gradient + narrow_norm_error(before) + narrow_norm_error(truth),
         .iterated = truth.dim() > 1});
    if (!all_pass(own)) {
      add_hint(own, length_hint(after.to(at::kDouble) - before, truth,
                                record.base ? "base's" : "its optimizer's own"));
    }
    std::ranges::move(own, std::back_inserter(all));
  }
  return all;
}

}  // namespace twinstep

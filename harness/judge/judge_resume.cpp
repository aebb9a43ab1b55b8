// The stages of a resumed run. What a checkpoint restores must be exactly the unbroken run's. What
// is computed from it may differ by rounding.

#include "harness/judge/judge.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/exact.h"
#include "harness/judge/stages/examples.h"
#include "harness/judge/stages/weight_change.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

namespace twinstep {
namespace {

constexpr const char* kUnbroken = "the unbroken run";

std::pair<const StepRecord&, const StepRecord&> runs_in(const StepRecord& resumed) {
  return {resumed, *resumed.unbroken};
}

bool took_update(const StepRecord& record) { return record.summary.outcome != Outcome::overflow; }

// SGD, Muon and unknown optimizers keep no count that can be read.
bool counts_updates(const Json& settings) {
  const std::string name = settings.value("name", "other");
  return name != "sgd" && name != "muon" && name != "other" && !settings.contains("guessed");
}

}  // namespace

Comparisons Judge::judge_start_of_resume(Step& step) {
  const auto [resumed, unbroken] = runs_in(step.record);
  if (!together_) return {};
  const bool first = last_.weights.empty();
  // Only the trained weights have an `updated`.
  TensorMap weights;
  for (const auto& [name, updated] : unbroken.after.weights)
    weights[name] = unbroken.before.weights.at(name);
  Comparisons all{compare_exactly(Stage::start, "weights", resumed.before.weights, weights)};
  add_hint(all, first
                    ? fmt::format("no step of {} had these weights; this is the nearest", kUnbroken)
                    : "the script changes them between its steps, and not as it did before");
  if (!first || !all_pass(all)) return all;

  for (const auto& [slot, expected] : unbroken.before.slots) {
    if (expected.empty()) continue;
    const TensorMap& found = resumed.before.slot(slot);
    Comparison& each = all.emplace_back(compare_exactly(Stage::start, slot, found, expected));
    if (each.passes()) continue;
    each.hint = reference::global_norm(found) == 0
                    ? "the optimizer's state is zero: it was not saved, or not loaded"
                    : "the optimizer's state is not the one that went with these weights";
  }
  for (const auto& [name, theirs] : unbroken.observed.account.settings) {
    const auto ours = resumed.observed.account.settings.find(name);
    if (!all_pass(all) || !counts_updates(theirs) ||
        ours == resumed.observed.account.settings.end())
      continue;
    const int64_t found = ours->second.value("update", int64_t{1}) - 1;
    const int64_t expected = theirs.value("update", int64_t{1}) - 1;
    if (found == expected) continue;
    all.push_back(
        compare_counts(Stage::start, "the optimizer's count of updates", found, expected));
  }
  return all;
}

Comparisons Judge::judge_data_of_resume(Step& step) {
  const auto [resumed, unbroken] = runs_in(step.record);
  const ExampleComparison found =
      compare_examples({"the resumed run", resumed.observed.account.examples},
                       {kUnbroken, unbroken.observed.account.examples}, subject_.precision);
  // Once the weights differ by rounding, so may what a model samples.
  if (!together_ && !found.comparison.passes() && resumed.observed.account.sampled) return {};
  if (found.comparable) return {found.comparison};
  coverage_.leave_undecided(Stage::data, "no call of the model was seen on the way to the loss");
  return {};
}

Comparisons Judge::judge_rate_of_resume(Step& step) {
  const auto [resumed, unbroken] = runs_in(step.record);
  Comparisons all;
  for (const auto& [name, theirs] : unbroken.observed.account.settings) {
    const auto ours = resumed.observed.account.settings.find(name);
    if (ours == resumed.observed.account.settings.end()) continue;
    const double found = ours->second.value("lr", 0.0);
    const double expected = theirs.value("lr", 0.0);
    all.push_back({.stage = Stage::counters,
                   .quantity = "learning rate",
                   .error = std::abs(found - expected),
                   .allowed = chain_roundoff(at::kFloat) * expected});
    if (all.back().passes()) continue;
    all.back().hint =
        fmt::format("the rate is {:.7g}, and {}'s {:.7g}", found, kUnbroken, expected);
  }
  if (resumed.loss_scale != unbroken.loss_scale && together_) {
    all.push_back(unusable(Stage::counters, "loss scale",
                           fmt::format("the loss scale is {:g}, and {}'s {:g}", resumed.loss_scale,
                                       kUnbroken, unbroken.loss_scale)));
  }
  return all.empty() ? all : Comparisons{*worst_of(all)};
}

Comparisons Judge::judge_gradient_of_resume(Step& step) {
  const auto [resumed, unbroken] = runs_in(step.record);
  if (!together_ || !took_update(resumed) || !took_update(unbroken)) return {};
  const double roundoff = chain_roundoff(dtype_of(subject_.precision));
  const double floor = chain_roundoff(at::kFloat) * reference::global_norm(unbroken.gradient);
  Comparisons all;
  for (const auto& [name, expected] : unbroken.gradient) {
    const double size = reference::l2_norm(expected);
    all.push_back({Stage::gradient, name, "values", distance(resumed.gradient.at(name), expected),
                   kNoiseMultiple * roundoff * size + floor, size});
  }
  all = where_truth_is_finite(std::move(all));
  if (all_pass(all)) return all;
  if (resumed.observed.account.on_gpu ||
      resumed.observed.layout.ways != unbroken.observed.layout.ways ||
      resumed.micro_batches != unbroken.micro_batches) {
    together_ = false;
    coverage_.leave_undecided(Stage::gradient,
                              "it differs, but so may the order of its sums on a GPU or in another "
                              "layout; resume on a CPU in the same layout to decide");
    return {};
  }
  add_hint(all, resumed.observed.account.draws != unbroken.observed.account.draws
                    ? "the model draws random numbers, and the generator's state was not restored"
                    : "the weights are the same, so the loss depends on something that was not "
                      "restored: its targets, a buffer, a count or another model");
  return all;
}

Comparisons Judge::judge_update_of_resume(Step& step) {
  const auto [resumed, unbroken] = runs_in(step.record);
  if (!together_ || !took_update(resumed) || !took_update(unbroken)) return {};
  coverage_.see_update(resumed);
  // Clipping passes an error of the whole gradient on to each tensor.
  const double of_the_whole = distance(resumed.gradient, unbroken.gradient) /
                              std::max(reference::global_norm(unbroken.gradient), 1e-300);
  Comparisons all;
  for (const auto& [name, updated] : unbroken.after.weights) {
    const at::Tensor& before = unbroken.before.weights.at(name);
    const at::Tensor truth = updated.to(at::kDouble) - before;
    // An update follows what rounding did to its gradient.
    const at::Tensor& gradient = unbroken.gradient.at(name);
    const double moved = distance(resumed.gradient.at(name), gradient);
    const double share = moved == 0 ? 0 : moved / std::max(reference::l2_norm(gradient), moved);
    Comparisons own = compare_change({.name = name,
                                      .before = before,
                                      .after = resumed.after.weights.at(name),
                                      .truth = truth,
                                      .noisy = truth,
                                      .element_error = kNoiseMultiple * (share + of_the_whole)});
    const std::string settings =
        settings_hint(resumed.observed.account, unbroken.observed.account, name, "before it was");
    add_hint(own, settings.empty() ? "the gradient and the rate are the same, so the optimizer "
                                     "depends on something that was not restored"
                                   : settings);
    std::ranges::move(own, std::back_inserter(all));
  }
  return all;
}

// What the script overwrites in each step, or only the first step makes, agrees by the second.
Comparisons Judge::judge_state_of_resume(Step& step) {
  const auto [resumed, unbroken] = runs_in(step.record);
  const std::set<std::string> earlier = std::exchange(differed_, {});
  if (!together_ || distance(resumed.after.weights, unbroken.after.weights) != 0) return {};
  const ScriptAccount& account = resumed.observed.account;
  const double roundoff =
      chain_roundoff(account.on_gpu ? dtype_of(subject_.precision) : at::kFloat);
  Comparisons failures;
  for (const auto& [name, expected] : unbroken.observed.account.state) {
    const auto found = account.state.find(name);
    if (found == account.state.end() || found->second.sketch.size() != expected.sketch.size())
      continue;
    double error = 0;
    for (size_t i = 0; i < expected.sketch.size(); ++i)
      error = std::hypot(error, found->second.sketch[i] - expected.sketch[i]);
    const Comparison each{.stage = Stage::state,
                          .tensor = name,
                          .quantity = "values",
                          .error = error,
                          .allowed = kNoiseMultiple * roundoff * expected.size,
                          .size = expected.size};
    if (each.passes()) continue;
    differed_.insert(name);
    // A variable that holds the loaded checkpoint stays as it is.
    if (expected.moves && found->second.moves && earlier.contains(name)) failures.push_back(each);
  }
  add_hint(
      failures,
      fmt::format("the script keeps it from step to step, and did not restore it{}",
                  failures.size() > 1 ? fmt::format(", nor {} more", failures.size() - 1) : ""));
  return failures;
}

}  // namespace twinstep

#include "harness/judge/coverage.h"

#include "harness/judge/stages/sum_check.h"

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

// Only the whole can vouch for a stage.
bool is_of_a_part(const Comparison& comparison) {
  const std::string& what = comparison.quantity;
  if (comparison.stage == Stage::gradient) return what != "values" && what != "scale";
  return comparison.module.has_value();
}

// Moments and clipping may be right while the weights do not move, so they decide no update.
bool can_decide(const Comparison& comparison) {
  if (comparison.stage == Stage::gradient) return comparison.decisive();
  if (comparison.stage == Stage::update)
    return comparison.quantity == "length" && comparison.decisive();
  return true;
}

}  // namespace

void Coverage::leave_undecided(Stage stage, const std::string& reason) {
  undecided_stages_.emplace(stage, reason);
}

void Coverage::leave_undecided(Stage stage, const std::string& tensor, double size) {
  undecided_tensors_.insert(name_of(stage) + "/" + tensor);
  unjudged_squares_[stage] += size * size;
}

void Coverage::coarsen(Stage stage, double resolution) {
  resolution_[stage] = std::max(resolution_[stage], resolution);
}

void Coverage::use(const Oracles& oracles) {
  for (const auto part : {&Oracles::model, &Oracles::objective, &Oracles::optimizer}) {
    Oracle& kept = oracles_.*part;
    if (oracles.*part == Oracle::none) continue;
    kept = kept == Oracle::none ? oracles.*part : std::max(kept, oracles.*part);
  }
}

void Coverage::add_step(const Comparisons& comparisons) {
  for (const Comparison& comparison : comparisons) {
    if (comparison.module) modules_.insert(comparison.module->name);
    if (comparison.quantity == kCommonWeight)
      factor_resolution_ =
          std::max(factor_resolution_.value_or(0), comparison.allowed + comparison.error);
    if (comparison.passes() && is_of_a_part(comparison)) continue;
    compared_.insert(comparison.stage);
    if (can_decide(comparison) || !comparison.passes()) decided_.insert(comparison.stage);
    if (comparison.size > 0 &&
        (comparison.stage != Stage::update || comparison.quantity == "length"))
      nonzero_.insert(comparison.stage);
    if (!comparison.undecided() || !comparison.passes()) continue;
    const std::string& what = comparison.tensor.empty() ? comparison.quantity : comparison.tensor;
    undecided_tensors_.insert(name_of(comparison.stage) + "/" + what);
  }
  for (const Stage stage : {Stage::gradient, Stage::update}) add_resolution(stage, comparisons);
  unjudged_squares_.clear();
}

// An error passes only if it is within every allowance, and rounding may offset as much of it as
// was found. A tensor that was left out may be wrong by its whole size. The coarsest step counts,
// since a fault may strike in that step alone.
void Coverage::add_resolution(Stage stage, const Comparisons& comparisons) {
  double hidden = unjudged_squares_[stage];
  double whole = hidden;
  bool decided = false;
  for (const Comparison& each : comparisons) {
    const bool of_the_tensor = each.quantity == "values" || each.quantity == "length";
    if (each.stage != stage || !(of_the_tensor || each.quantity == "direction")) continue;
    const double slack = each.allowed + std::min(each.error, each.allowed);
    // A weight cannot show more of its update than its rounding lets through.
    hidden += std::pow(stage == Stage::update ? std::min(slack, each.size) : slack, 2);
    if (of_the_tensor) whole += each.size * each.size;
    decided = decided || can_decide(each);
  }
  if (decided) resolution_[stage] = std::max(resolution_[stage], std::sqrt(hidden / whole));
}

std::string Coverage::why_not_checked(Stage stage) const {
  if (const auto given = undecided_stages_.find(stage); given != undecided_stages_.end())
    return given->second;
  const bool update = stage == Stage::update;
  if (!compared_.contains(stage)) {
    if (stage == Stage::start) return "that takes two steps with their weights; record more";
    return "no step got that far; record steps that have targets and do not overflow";
  }
  if (!nonzero_.contains(stage)) {
    return update ? "no weight had to move, as at a rate of 0; record later steps"
                  : "it is zero, as when all labels are masked; record steps that have targets";
  }
  return update
             ? "every change is lost in the rounding of the weights; raise the rate, or keep "
               "the weights in fp32"
             : "every tensor is lost in the rounding noise; run in fp32, or record earlier steps";
}

Assurance Coverage::assurance() const {
  Assurance assurance{.oracles = oracles_,
                      .factor_resolution = factor_resolution_,
                      .modules = std::ssize(modules_)};
  for (int i = 0; i < static_cast<int>(Stage::crash); ++i) {
    const auto stage = static_cast<Stage>(i);
    if (decided_.contains(stage) && !undecided_stages_.contains(stage)) {
      assurance.checked.push_back(stage);
      if (resolution_.contains(stage)) assurance.resolution[stage] = resolution_.at(stage);
    } else {
      assurance.not_checked.push_back(name_of(stage));
      assurance.reasons[stage] = why_not_checked(stage);
    }
  }
  std::ranges::copy(undecided_tensors_, std::back_inserter(assurance.not_checked));
  return assurance;
}

}  // namespace twinstep

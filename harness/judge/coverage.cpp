#include "harness/judge/coverage.h"

#include "harness/judge/stages/sum_check.h"
#include "reference/optimizers/optimizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

// Beyond these, a stage's agreement says too little for a pass.
constexpr double kCoarsestResolution = 0.5;
constexpr double kMostUndecided = 0.1;  // of its norm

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

/// Sums of squares over the tensors of one step's gradient or update.
struct Squares {
  double whole = 0;
  double hidden = 0;     // of the errors that would have passed
  double undecided = 0;  // of the tensors that are
  bool decided = false;  // some tensor is

  double resolution() const { return std::sqrt(hidden / whole); }
  double undecided_share() const { return std::sqrt(undecided / whole); }
  bool vouches() const {
    return decided && resolution() <= kCoarsestResolution && undecided_share() <= kMostUndecided;
  }
};

// An error passes only if it is within every allowance, and rounding may offset as much of it as
// was found. The tensors that were `left_out` may be wrong by their whole size.
Squares squares_of(Stage stage, const Comparisons& comparisons, double left_out) {
  Squares squares{left_out, left_out, left_out};
  for (const Comparison& each : comparisons) {
    const bool of_the_tensor = each.quantity == "values" || each.quantity == "length";
    if (each.stage != stage || !(of_the_tensor || each.quantity == "direction")) continue;
    const double slack = each.allowed + std::min(each.error, each.allowed);
    // A weight cannot show more of its update than its rounding lets through.
    squares.hidden += std::pow(stage == Stage::update ? std::min(slack, each.size) : slack, 2);
    squares.decided = squares.decided || can_decide(each);
    if (!of_the_tensor) continue;
    squares.whole += each.size * each.size;
    if (each.undecided()) squares.undecided += std::pow(each.storable.value_or(each.size), 2);
  }
  return squares;
}

std::string first_and_others(const std::string& first, size_t count) {
  return count == 1 ? first : fmt::format("{} and {} more", first, count - 1);
}

}  // namespace

bool vouch_for_gradient(const Comparisons& comparisons) {
  return all_pass(comparisons) && std::ranges::none_of(comparisons, &Comparison::lacks_truth) &&
         squares_of(Stage::gradient, comparisons, 0).vouches();
}

void Coverage::leave_undecided(Stage stage, const std::string& reason) {
  undecided_stages_.emplace(stage, reason);
}

void Coverage::leave_out(const std::string& tensor, double size) {
  undecided_tensors_.insert("gradient/" + tensor);
  left_out_.insert(tensor);
  left_out_squares_ += size * size;
}

void Coverage::coarsen(const std::string& quantity, double resolution) {
  coarsest_backward_ = std::max(coarsest_backward_, {resolution, quantity});
}

void Coverage::see_sample(const Sample& sample, const TensorMap& elements) {
  Sampled& totals = sampled_ ? *sampled_ : sampled_.emplace();
  totals.tokens += sample.tokens;
  totals.rows += sample.rows;
  totals.document += sample.document;
  for (const auto& [name, tensor] : elements) {
    totals.elements += sample.elements.at(name);
    totals.updated += tensor.numel();
  }
}

void Coverage::see_link(const Comparison& comparison) {
  if (comparison.size == 0 || !comparison.passes()) return;
  ++links_;
  const double resolution = (comparison.allowed + comparison.error) / comparison.size;
  if (resolution <= kCoarsestResolution) return coarsen(comparison.quantity, resolution);
  ++undecided_links_;
  const std::string module = comparison.module ? comparison.module->name : "loss";
  undecided_tensors_.insert("gradient/" + (comparison.tensor.empty() ? module : comparison.tensor));
}

void Coverage::use(const Oracles& oracles) {
  for (const auto part : {&Oracles::model, &Oracles::objective, &Oracles::optimizer}) {
    Oracle& kept = oracles_.*part;
    if (oracles.*part == Oracle::none) continue;
    kept = kept == Oracle::none ? oracles.*part : std::max(kept, oracles.*part);
  }
}

void Coverage::see_update(const StepRecord& record) {
  has_wide_weights_ = std::ranges::all_of(
      record.after.weights, [](const auto& each) { return each.second.element_size() > 2; });
  const auto& settings = record.observed.account.settings;
  if (record.groups.empty() && settings.empty()) return;
  const double whole = reference::global_norm(record.gradient);
  for (const auto& [name, gradient] : record.gradient) {
    if (record.groups.contains(name) || settings.contains(name)) {
      stepped_.insert(name);
      never_stepped_.erase(name);
    } else if (const double size = reference::l2_norm(gradient);
               size > 0 && !stepped_.contains(name)) {
      never_stepped_[name] = std::max(never_stepped_[name], size / whole);
    }
  }
}

void Coverage::add_step(const Comparisons& comparisons) {
  for (const Comparison& comparison : comparisons) {
    if (comparison.lacks_truth) {
      without_truth_.insert(comparison.stage);
      continue;
    }
    if (!comparison.passes()) failed_.insert(comparison.stage);
    if (comparison.module) modules_.insert(comparison.module->name);
    if (comparison.quantity == kCommonWeight)
      factor_resolution_ =
          std::max(factor_resolution_.value_or(0), comparison.allowed + comparison.error);
    if (comparison.passes() && is_of_a_part(comparison)) continue;
    compared_.insert(comparison.stage);
    if (can_decide(comparison) || !comparison.passes()) decided_.insert(comparison.stage);
    if (!comparison.undecided() || !comparison.passes()) continue;
    const std::string& what = comparison.tensor.empty() ? comparison.quantity : comparison.tensor;
    undecided_tensors_.insert(name_of(comparison.stage) + "/" + what);
  }
  for (const Stage stage : training_stages()) add_shares(stage, comparisons);
  left_out_squares_ = 0;
}

// The coarsest step counts, since a fault may strike in that step alone. One that is too coarse to
// vouch is undecided as a whole. That matters little where it is small beside the others, as at the
// start of a warm-up, or where the targets' gradients happen to cancel.
void Coverage::add_shares(Stage stage, const Comparisons& comparisons) {
  const Squares step =
      squares_of(stage, comparisons, stage == Stage::gradient ? left_out_squares_ : 0);
  Shares& shares = shares_[stage];
  shares.squares += step.whole;
  shares.undecided_squares += step.vouches() ? step.undecided : step.whole;
  if (step.vouches()) {
    shares.resolution = std::max(shares.resolution.value_or(0), step.resolution());
  } else if (step.decided) {
    shares.worst_resolution = std::max(shares.worst_resolution, step.resolution());
    shares.worst_undecided = std::max(shares.worst_undecided, step.undecided_share());
  }
}

std::string Coverage::why_too_coarse(Stage stage) const {
  const Shares& shares = shares_.at(stage);
  const bool update = stage == Stage::update;
  if (!update && !left_out_.empty()) {
    return fmt::format(
        "over a tenth of it is undecided, and no oracle covers {}; let every optimizer step in "
        "every update and the loss read only the model's outputs, or give a plain script with "
        "--base",
        first_and_others(*left_out_.begin(), left_out_.size()));
  }
  const char* rounding = update ? "the rounding of the weights" : "the rounding noise";
  const char* remedy = "run in a wider format, or record earlier steps";
  if (update) {
    remedy = has_wide_weights_
                 ? "raise the rate, or record later steps"
                 : "raise the rate, record later steps, or keep 16-bit weights in fp32";
  }
  if (shares.worst_resolution > kCoarsestResolution) {
    return fmt::format("an error of {:.0f}% could hide in {}, and a pass allows {:.0f}%; {}",
                       std::ceil(100 * shares.worst_resolution), rounding,
                       100 * kCoarsestResolution, remedy);
  }
  if (shares.worst_undecided > 0) {
    return fmt::format("the tensors that are lost in {} hold {:.0f}% of it; {}", rounding,
                       std::ceil(100 * shares.worst_undecided), remedy);
  }
  return fmt::format("{}every {} is lost in {}; {}", shares.resolution ? "in some steps, " : "",
                     update ? "change" : "tensor", rounding, remedy);
}

// Empty unless the stage had its input, and its comparisons pass and say too little.
std::string Coverage::why_inconclusive(Stage stage) const {
  if (failed_.contains(stage)) return "";
  if (without_truth_.contains(stage)) {
    return "the oracle's own result is not finite, so nothing can be held against it; look for an "
           "overflow or a division by zero in the plain code, or record other steps";
  }
  if (undecided_stages_.contains(stage) || !shares_.contains(stage)) return "";
  const Shares& shares = shares_.at(stage);
  const bool update = stage == Stage::update;
  double waiting = 0;
  for (const auto& [name, share] : never_stepped_) waiting = std::hypot(waiting, share);
  if (update && waiting > kMostUndecided) {
    return fmt::format(
        "no optimizer stepped {}, with {:.0f}% of the gradient; record more updates with --steps",
        first_and_others(never_stepped_.begin()->first, never_stepped_.size()),
        100 * std::min(waiting, 1.0));
  }
  if (shares.undecided_squares > kMostUndecided * kMostUndecided * shares.squares)
    return why_too_coarse(stage);
  if (!update &&
      static_cast<double>(undecided_links_) > kMostUndecided * static_cast<double>(links_)) {
    return fmt::format(
        "{} of the {} results that were sampled are lost in the rounding noise; run in a "
        "wider format, or record earlier steps",
        undecided_links_, links_);
  }
  if (update || coarsest_backward_.first <= kCoarsestResolution) return "";
  return fmt::format(
      "finite differences would miss an error of {:.0f}% in the {}; let that run in fp32, or give "
      "a plain model as the reference",
      std::ceil(100 * coarsest_backward_.first), coarsest_backward_.second);
}

std::string Coverage::why_not_checked(Stage stage) const {
  if (const auto given = undecided_stages_.find(stage); given != undecided_stages_.end())
    return given->second;
  if (decided_.contains(stage)) return "";
  if (!compared_.contains(stage)) {
    if (stage == Stage::start) return "that takes two steps with their weights; record more";
    return "no step got that far; record steps that have targets and do not overflow";
  }
  return stage == Stage::update
             ? "no weight had to move, as at a rate of 0; record later steps"
             : "it is zero, as when all labels are masked; record steps that have targets";
}

Assurance Coverage::assurance() const {
  Assurance assurance{.oracles = oracles_, .modules = std::ssize(modules_), .sampled = sampled_};
  for (int i = 0; i < static_cast<int>(Stage::crash); ++i) {
    const auto stage = static_cast<Stage>(i);
    std::string reason = why_inconclusive(stage);
    if (reason.empty()) {
      reason = why_not_checked(stage);
    } else {
      assurance.inconclusive.push_back(stage);
    }
    if (!reason.empty()) {
      assurance.not_checked.push_back(name_of(stage));
      assurance.reasons[stage] = reason;
      continue;
    }
    assurance.checked.push_back(stage);
    const bool gradient = stage == Stage::gradient;
    if (gradient) assurance.factor_resolution = factor_resolution_;
    if (!shares_.contains(stage)) continue;
    if (const std::optional<double> resolution = shares_.at(stage).resolution)
      assurance.resolution[stage] = std::max(*resolution, gradient ? coarsest_backward_.first : 0);
  }
  std::ranges::copy(undecided_tensors_, std::back_inserter(assurance.not_checked));
  for (const auto& [name, share] : never_stepped_)
    assurance.not_checked.push_back("update/" + name);
  return assurance;
}

}  // namespace twinstep

#include "harness/judge/stages/term_weights.h"

#include "harness/judge/stages/term_place.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

constexpr const char* kLabels = "labels before the shift";

// Each micro-batch has the same share, or one by its rows, though their counts differ.
bool is_mean_of_means(const TermPlace& place) {
  const auto has_even_shares = [&](const Count& of) {
    return place.is_even([&](const LossTerm& term) { return term.weight * of(term); });
  };
  const auto by_name = [&](const auto& each) { return has_even_shares(named_count(each.first)); };
  return std::ranges::any_of(place.counts(), has_even_shares) || place.shares_follow(examples_of) ||
         (place.terms()[0].kept && std::ranges::any_of(place.terms()[0].other_counts, by_name));
}

Comparison unequal_weights(const TermPlace& place) {
  const auto [least, most] = place.range(&LossTerm::weight);
  const double fair = place.total() / place.sum(&LossTerm::count);
  const bool of_means = is_mean_of_means(place);
  std::string hint = fmt::format(
      "the terms of {} weigh from {:.4g} to {:.4g} times their share, by their micro-batch",
      place.name(), least / fair, most / fair);
  if (of_means && place.passes() > 1 && place.totals(place.passes())) {
    hint += fmt::format(
        ": the step adds {:g} means over unequal counts, and does not divide by their number, "
        "which is a fault of its own",
        place.passes());
  } else if (of_means) {
    hint += ": the step is a mean of means over unequal counts";
  }
  return place.fault(of_means ? Cause::mean_of_means : Cause::unequal_weights, most, least, hint);
}

Comparison not_divided(const TermPlace& place, double times, const char* over) {
  return place.fault(Cause::not_divided, times, 1,
                     fmt::format("the gradient of {} is {:.3f} times too large: the means of {:g} "
                                 "{} are added, and not divided by their number",
                                 place.name(), times, times, over));
}

Comparison divided_twice(const TermPlace& place, double times, const char* by) {
  return place.fault(Cause::divided_twice, 1, times,
                     fmt::format("the gradient of {} is {:.3f} times too small: it is divided "
                                 "twice by the number of {}",
                                 place.name(), times, by));
}

std::optional<Comparison> find_lost_pass(const TermPlace& place) {
  const double lost = place.range(&LossTerm::lost).second;
  if (lost == 0 || !place.is_average() || place.totals(1)) return std::nullopt;
  // A sum over each example's elements totals more than 1, so only its divisor shows the loss.
  const double all = place.passes() + lost;
  const double rest = place.total() < 1 - place.doubt() ? place.total() : place.passes() / all;
  if (rest != place.total() && place.divisions_by(all) == 0 && !place.has_factor(1 / all))
    return std::nullopt;
  return place.fault(
      Cause::micro_batch_lost, rest, 1,
      fmt::format("{:g} of the step's passes never reach the gradient, and the others "
                  "weigh {:.4g} in all",
                  lost, rest));
}

/// One step's terms, with what happened to their gradient later.
class StepTerms {
 public:
  StepTerms(const StepRecord& record, double factor, double summed)
      : record_(record),
        ranks_(static_cast<double>(record.ranks.value_or(1))),
        factor_(factor),
        summed_(summed),
        places_(places_of(record, factor * summed / ranks_)) {}

  const std::vector<TermPlace>& places() const { return places_; }

  // The script defines the loss, so only what no loss can mean is a fault.
  void judge_as_written(Weighing& weighing, const std::set<Cause>& accepted) const {
    const auto consider = [&](const std::optional<Comparison>& fault) {
      if (!fault || weighing.fault) return;
      if (!accepted.contains(fault->cause.value_or(Cause{}))) {
        weighing.fault = fault;
        return;
      }
      weighing.accepted.push_back(*fault);
    };
    for (const TermPlace& place : places_) {
      if (!weighing.fault) consider(find_unequal(place, weighing));
      consider(find_lost_pass(place));
      if (!weighing.fault && place.is_average() && !place.totals(1) && !is_divided_in_update())
        consider(find_wrong_division(place, weighing));
    }
    if (!is_factor_a_divisor()) consider(scaled_after_backward());
  }

  // We define the loss up to a constant, so any total that a known mistake explains is one.
  std::optional<Comparison> find_wrong_total(const TermPlace& place) const {
    const double total = place.total();
    if (auto lost = find_lost_pass(place)) return lost;
    if (is_divided_in_update()) return std::nullopt;
    std::vector<std::pair<double, const char*>> splits{
        {place.passes(), "micro-batches"},
        {ranks_, "ranks"},
        {place.passes() * ranks_, "micro-batches on all ranks"}};
    for (const auto& [name, size] : record_.observed.layout.dimensions)
      splits.emplace_back(size, "ranks");
    for (const auto& [way, size] : record_.observed.layout.ways) splits.emplace_back(size, "ranks");
    const bool written = place.has_factor(total) && place.near(factor_, 1);
    for (const auto& [count, what] : splits) {
      if (count > 1 && place.near(total, count)) return not_divided(place, count, what);
      if (count > 1 && place.near(total, 1 / count) && !written)
        return divided_twice(place, count, what);
    }
    const double targets = place.sum(&LossTerm::count);
    for (const auto& [name, ignored] : place.terms()[0].other_counts) {
      const double count = place.sum(named_count(name));
      if (place.has_factor(total) || !place.near(place.total(named_count(name)), 1)) continue;
      return place.fault(
          name == kLabels ? Cause::labels_counted_before_shift : Cause::miscounted, total, 1,
          fmt::format("the loss of {:g} targets is divided by the {:g} {}", targets, count, name));
    }
    const double stated = place.terms()[0].stated_count;
    if (stated > 0 && place.divisions_by(stated) > 0 && !place.near(stated, targets) &&
        !place.near(stated * ranks_, targets)) {
      return place.fault(Cause::miscounted, total, 1,
                         fmt::format("the step has {:g} targets, and num_items_in_batch is {:g}",
                                     targets, stated));
    }
    const bool scaled =
        factor_ != 1 && !(place.reduction() == Reduction::sum || is_a_count(factor_));
    return scaled ? std::optional(scaled_after_backward()) : std::nullopt;
  }

 private:
  std::optional<Comparison> find_unequal(const TermPlace& place, Weighing& weighing) const {
    if (place.reduction() != Reduction::mean && place.reduction() != Reduction::sum)
      return std::nullopt;
    // Examples of different sizes, such as images, may each count once.
    if (place.is_even(&LossTerm::weight) ||
        place.is_even([](const LossTerm& term) { return term.weight * term.per_example; }) ||
        follows_another_term(place))
      return std::nullopt;
    Comparison fault = unequal_weights(place);
    // A factor on a micro-batch of one example is that example's, such as its reward.
    const bool singly = place.range(examples_of).second <= 1;
    const bool computed = place.range(&LossTerm::computed).second > 0;
    if (!singly && (fault.cause == Cause::mean_of_means || !computed)) return fault;
    if (!singly || fault.cause == Cause::mean_of_means)
      weighing.warnings.push_back({"", fault.hint, fault.cause});
    return std::nullopt;
  }

  // A term of the whole micro-batch, such as a balancing loss, may be weighed by its tokens.
  bool follows_another_term(const TermPlace& place) const {
    for (const TermPlace& other : places_) {
      if (&other == &place || other.terms().size() != place.terms().size() ||
          !other.is_even(&LossTerm::weight))
        continue;
      for (const Count& count : other.counts()) {
        const auto theirs = [&](const LossTerm& term) {
          return count(other.terms().at(&term - place.terms().data()));
        };
        const auto ratio = [&](const LossTerm& term) { return term.weight / theirs(term); };
        if (!other.is_even(count) && (place.shares_follow(theirs) || place.is_even(ratio)))
          return true;
      }
    }
    return false;
  }

  std::optional<Comparison> find_wrong_division(const TermPlace& place, Weighing& weighing) const {
    const double passes = place.passes();
    if (summed_ > 1 && place.near(factor_, 1) && place.totals(summed_))
      return not_divided(place, summed_, "ranks");
    if (passes < 2) return std::nullopt;
    double whole_loss = 0;
    for (const TermPlace& each : places_) whole_loss += each.total();
    // A division is of the whole loss, so (a + b) / 2 and a + b / 2 have none.
    const bool all_are_divided = std::ranges::all_of(places_, &TermPlace::is_seen_to_be_divided) &&
                                 !place.near(whole_loss, 1);
    // The loss may be a mean of several terms, but with two micro-batches its halving misleads.
    const bool is_too_small =
        place.totals(1 / passes) || (passes > 2 && place.near(whole_loss, 1 / passes));
    if (is_too_small && all_are_divided) {
      // Half a square is no second division.
      const bool in_the_loss =
          passes > 2 && place.terms()[0].alone && place.divisions_by(passes) > 1;
      if (in_the_loss || place.near(factor_, 1 / passes))
        return divided_twice(place, passes, "micro-batches");
    }
    if (!place.near(factor_ * summed_, 1)) return std::nullopt;
    const bool undivided = place.totals(passes) || place.near(whole_loss, passes);
    if (undivided && !place.is_seen_to_be_divided() &&
        !(is_weighed_by_shares() && !place.totals(passes)))
      return not_divided(place, passes, "micro-batches");
    if (place.totals(passes) && place.has_factor(passes)) {
      weighing.notices.push_back(fmt::format(
          "a factor of {0:g} on {1} undoes its division by the {0:g} micro-batches, which is taken "
          "as meant",
          passes, place.name()));
    }
    return std::nullopt;
  }

  bool is_weighed_by_shares() const {
    return std::ranges::any_of(places_, &TermPlace::is_seen_to_be_divided);
  }

  bool is_a_count(double factor) const {
    return std::ranges::any_of(counts_in(record_),
                               [&](double count) { return places_[0].near(factor * count, 1); });
  }

  bool is_divided_in_update() const {
    return std::ranges::any_of(record_.observed.update_factors, [&](double factor) {
      return std::abs(factor) != 1 && is_a_count(std::abs(factor));
    });
  }

  bool is_factor_a_divisor() const {
    const auto may_need_it = [](const TermPlace& place) {
      return !place.is_average() || place.totals(1);
    };
    return places_.empty() || is_a_count(factor_) ||
           (factor_ > 0 && std::ranges::any_of(places_, may_need_it));
  }

  Comparison scaled_after_backward() const {
    return places_[0].fault(
        Cause::scaled_after_backward, factor_, 1,
        fmt::format("after backward, the trainer's own code multiplies the gradient by {:.6g}, "
                    "which is no count of the step",
                    factor_));
  }

  const StepRecord& record_;
  double ranks_;
  double factor_;
  double summed_;
  std::vector<TermPlace> places_;
};

}  // namespace

std::vector<double> counts_in(const StepRecord& record) {
  const auto ranks = static_cast<double>(record.ranks.value_or(1));
  std::vector<double> counts{1, static_cast<double>(record.micro_batches.value_or(1))};
  for (const TermPlace& place : places_of(record, 1)) {
    counts.insert(counts.end(), {place.passes(), place.sum(examples_of),
                                 place.total(),  // which a loss scale of the script's own is in
                                 place.total() / place.passes()});
    for (const Count& count : place.counts()) counts.push_back(place.sum(count));
    for (const double factor : place.terms()[0].factors) counts.push_back(std::abs(factor));
  }
  for (const double count : std::vector(counts)) {
    if (ranks > 1) counts.insert(counts.end(), {count * ranks, count / ranks});
  }
  return counts;
}

Weighing TermWeights::judge(const StepRecord& record, double factor, double summed) {
  const StepTerms step(record, factor, summed);
  Weighing weighing;
  const bool as_written = record.observed.objective == Oracle::own;
  weighing.is_in_truth = as_written;
  if (as_written) weighing.share = weighing.total = factor > 0 ? factor * summed : 1;
  if (step.places().empty()) return weighing;
  const TermPlace& place = step.places()[0];
  const double total = place.total();
  const double weight = place.terms()[0].weight;
  const std::optional<Earlier> earlier =
      std::exchange(earlier_, Earlier{total, weight, place.passes()});
  // An epoch's last step, or the first of a loop that steps where `index % N == 0`:
  // https://github.com/rasbt/LLMs-from-scratch/issues/299
  const bool one_is_short = earlier && place.passes() != earlier->passes &&
                            place.near(std::max(total, earlier->total), 1) &&
                            place.near(total / place.passes(), earlier->total / earlier->passes);
  if (one_is_short) {
    const auto [fewer, more] = std::minmax({place.passes(), earlier->passes});
    weighing.warnings.push_back(
        {"",
         fmt::format(
             "a step of {:g} micro-batches is divided by {:g}, as the full ones are, so its "
             "gradient is too small",
             fewer, more),
         Cause::short_step});
  }
  if (as_written) {
    step.judge_as_written(weighing, accepted_);
    return weighing;
  }
  weighing.total = total;
  if (!place.is_even(&LossTerm::weight)) {
    const Comparison unequal = unequal_weights(place);
    const bool kept = place.terms()[0].kept;
    if (!kept || !accepted_.contains(unequal.cause.value_or(Cause{}))) {
      weighing.fault = unequal;
      weighing.is_in_truth = kept;
      return weighing;
    }
    weighing.accepted.push_back(unequal);
  }
  if (place.near(total, 1)) return weighing;

  std::optional<Comparison> fault = step.find_wrong_total(place);
  const bool is_short = one_is_short && !find_lost_pass(place) && !record.observed.declared;
  if (is_short || (fault && accepted_.contains(fault->cause.value_or(Cause{})))) {
    if (!is_short) weighing.accepted.push_back(*fault);
    weighing.share = total;
    return weighing;
  }
  weighing.fault = std::move(fault);
  if (weighing.fault || record.observed.declared) return weighing;
  // A constant stays the same, on the mean or on the sum. A weight by the examples is a sum's too.
  const bool by_examples = place.near(weight * place.sum(examples_of), 1);
  if (earlier && !by_examples && !place.near(total, earlier->total) &&
      (place.near(earlier->total, 1) ||
       (place.terms()[0].factors.empty() && !place.near(weight, earlier->weight)))) {
    weighing.fault = place.fault(
        Cause::miscounted, total, 1,
        fmt::format("the loss is {:.6g} times the mean over its targets, and was {:.6g} times that "
                    "in the step before",
                    total, earlier->total));
    if (!accepted_.contains(Cause::miscounted)) return weighing;
    weighing.accepted.push_back(*weighing.fault);
    weighing.fault.reset();
  }
  weighing.share = total;
  weighing.notices.emplace_back(
      "the loss is a multiple of the mean over its targets, which is taken as meant; with "
      "--weighting it must be the mean");
  return weighing;
}

}  // namespace twinstep

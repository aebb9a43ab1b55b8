#include "harness/judge/stages/term_place.h"

#include "harness/judge/noise/allowance.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace twinstep {

Count named_count(const std::string& name) {
  return [name](const LossTerm& term) {
    const auto found = term.other_counts.find(name);
    return found == term.other_counts.end() ? term.count : found->second;
  };
}

TermPlace::TermPlace(std::vector<LossTerm> terms, double multiple) : terms_(std::move(terms)) {
  std::map<int64_t, double> passes;
  for (LossTerm& term : terms_) {
    term.weight = std::abs(term.weight * multiple);
    doubt_ = std::max(doubt_, kNoiseMultiple * term.roundoff);
    passes_ = std::max(passes_, ++passes[term.rank]);
  }
  name_ = terms_[0].name;
  reduction_ = terms_[0].reduction;
  std::erase_if(terms_, [](const LossTerm& term) { return term.count == 0; });
}

double TermPlace::sum(const Count& of) const {
  double all = 0;
  for (const LossTerm& term : terms_) all += of(term);
  return all;
}

double TermPlace::total(const Count& count) const {
  return sum([&](const LossTerm& term) { return term.weight * count(term); });
}

std::pair<double, double> TermPlace::range(const Count& of) const {
  const auto [least, most] = std::ranges::minmax(terms_ | std::views::transform(of));
  return {least, most};
}

bool TermPlace::shares_follow(const Count& count) const {
  return is_even([&](const LossTerm& term) { return term.weight * term.count / count(term); });
}

std::vector<Count> TermPlace::counts() const {
  std::vector<Count> all{&LossTerm::count};
  if (reduction_ != Reduction::sum) return all;
  for (const auto& [name, count] : terms_[0].other_counts) all.push_back(named_count(name));
  return all;
}

bool TermPlace::totals(double wanted) const {
  return std::ranges::any_of(counts(), [&](const Count& of) { return near(total(of), wanted); });
}

bool TermPlace::is_average() const {
  const LossTerm& first = terms_[0];
  if (reduction_ != Reduction::sum) return reduction_ != Reduction::other;
  return !first.divisors.empty() ||
         std::ranges::any_of(first.factors, [](double f) { return std::abs(f) < 1; });
}

int64_t TermPlace::divisions_by(double number) const {
  return std::ranges::count_if(terms_[0].divisors, [&](double d) { return near(d, number); });
}

bool TermPlace::has_factor(double number) const {
  return std::ranges::any_of(terms_[0].factors,
                             [&](double factor) { return near(std::abs(factor), number); });
}

bool TermPlace::is_seen_to_be_divided() const {
  const auto divides = [&](const Count& of) {
    const double all = sum(of);
    return divisions_by(all) > 0 || has_factor(of(terms_[0]) / all) ||
           divisions_by(all / of(terms_[0])) > 0;
  };
  return divisions_by(passes_) > 0 || has_factor(1 / passes_) ||
         std::ranges::any_of(counts(), divides) || has_shares();
}

bool TermPlace::has_shares() const {
  for (size_t i = 0; i < terms_[0].factors.size(); ++i) {
    const auto factor = [&](const LossTerm& term) {
      return i < term.factors.size() ? std::abs(term.factors[i]) : 0;
    };
    const auto of_first_rank = [&](const LossTerm& term) {
      return term.rank == terms_[0].rank ? factor(term) : 0;
    };
    for (const double all : {sum(factor), sum(of_first_rank)}) {
      if (near(all, 1) || divisions_by(all) > 0) return true;
    }
  }
  return false;
}

Comparison TermPlace::fault(Cause cause, double found, double expected, std::string hint) const {
  return {.stage = Stage::gradient,
          .quantity = "weight of the loss's terms",
          .error = std::abs(found / expected - 1),
          .allowed = doubt_,
          .size = 1,
          .hint = std::move(hint),
          .cause = cause,
          .excerpt = {{0, expected, found}}};
}

std::vector<TermPlace> places_of(const StepRecord& record, double multiple) {
  std::map<std::string, std::vector<LossTerm>> grouped;
  for (const LossTerm& term : record.observed.terms) grouped[term.place].push_back(term);
  std::vector<TermPlace> places;
  for (auto& [key, terms] : grouped) {
    TermPlace place(std::move(terms), multiple);
    if (!place.terms().empty() && place.total() > 0) places.push_back(std::move(place));
  }
  return places;
}

double examples_of(const LossTerm& term) { return static_cast<double>(term.examples); }

}  // namespace twinstep

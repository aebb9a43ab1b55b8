#include "harness/result/summary.h"

#include "harness/result/advice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace twinstep {
namespace {

std::string in_words(std::vector<std::string> items) {
  if (items.size() < 2) return items.empty() ? "" : items[0];
  const std::string last = items.back();
  items.pop_back();
  return fmt::format("{} and {}", fmt::join(items, ", "), last);
}

Oracle weakest_oracle(const std::vector<const Assurance*>& all, TrainerPart part) {
  Oracle weakest = Oracle::reference;
  for (const Assurance* each : all) weakest = std::max(weakest, each->oracles.of(part));
  return weakest;
}

std::string plain_name(TrainerPart part) {
  return part == TrainerPart::objective ? "loss" : name_of(part);
}

// Where the reference has not run the model, it has given a formula and no numbers.
const char* meaning_of(Oracle oracle, bool reference_ran) {
  if (oracle == Oracle::reference) return reference_ran ? "the reference" : "Twinstep's formulas";
  return oracle == Oracle::pristine ? "the library's pristine code" : "your plain version";
}

std::string describe_oracles(const std::vector<const Assurance*>& all) {
  std::map<Oracle, std::vector<std::string>> parts;
  for (const TrainerPart part : kParts) {
    const Oracle oracle = weakest_oracle(all, part);
    if (oracle < Oracle::own) parts[oracle].push_back(plain_name(part));
  }
  const bool reference_ran = weakest_oracle(all, TrainerPart::model) == Oracle::reference;
  std::vector<std::string> phrases;
  phrases.reserve(parts.size());
  for (const auto& [oracle, names] : parts) {
    phrases.push_back(
        fmt::format("{} ({})", meaning_of(oracle, reference_ran), fmt::join(names, ", ")));
  }
  return phrases.empty() ? "" : " against " + in_words(phrases);
}

std::string describe_as_written(const std::vector<const Assurance*>& all) {
  std::vector<std::string> phrases;
  for (const TrainerPart part : kParts) {
    if (weakest_oracle(all, part) != Oracle::own) continue;
    phrases.push_back(fmt::format("the {}'s {} (give {})", plain_name(part),
                                  part == TrainerPart::model ? "forward pass" : "formula",
                                  flags_that_define(part)));
  }
  return phrases.empty() ? "" : "; taken as written, and not checked: " + in_words(phrases);
}

// Two digits, rounded up.
std::string as_percent(double share) {
  const double unit = std::pow(10, std::floor(std::log10(100 * share)) - 1);
  return fmt::format("{:g}%", std::ceil(100 * share / unit) * unit);
}

std::string describe_resolution(const std::vector<const Assurance*>& all) {
  std::vector<std::string> phrases;
  for (const Stage stage : training_stages()) {
    double coarsest = 0;
    for (const Assurance* each : all) {
      const auto found = each->resolution.find(stage);
      coarsest = std::max(coarsest, found == each->resolution.end() ? INFINITY : found->second);
    }
    phrases.push_back(std::isfinite(coarsest) ? fmt::format("up to {} of error in the {}",
                                                            as_percent(coarsest), name_of(stage))
                                              : "any error in the " + name_of(stage));
  }
  double factor = 0;
  for (const Assurance* each : all)
    factor = std::max(factor, each->factor_resolution.value_or(INFINITY));
  const std::string sharper =
      std::isfinite(factor) && factor > 0
          ? fmt::format(", but no factor on the gradient beyond {}", as_percent(factor))
          : "";
  return in_words(phrases) + " could have slipped by" + sharper;
}

std::string describe_sample(const std::vector<const Assurance*>& all) {
  const std::optional<Sampled>& sampled = all[0]->sampled;
  if (all.size() > 1 || !sampled) return "";
  return fmt::format(
      "; sampled: attention at {} of {} tokens, other modules at {}, and the update at {} of its "
      "elements (--effort full checks all)",
      sampled->document, sampled->tokens, sampled->rows,
      as_percent(static_cast<double>(sampled->updated) / static_cast<double>(sampled->elements)));
}

}  // namespace

std::string format_summary(const std::vector<ScenarioResult>& results) {
  std::vector<const Assurance*> all;
  std::set<Stage> diverged;
  for (const ScenarioResult& result : results) {
    if (result.assurance.checked.empty() && result.assurance.reasons.empty()) continue;
    all.push_back(&result.assurance);
    if (result.first_divergence) diverged.insert(result.first_divergence->comparison.stage);
  }
  if (all.empty()) return "";

  std::vector<std::string> stages;
  for (int i = 0; i <= static_cast<int>(Stage::crash); ++i) {
    const auto stage = static_cast<Stage>(i);
    const auto has_it = [&](const Assurance* each) {
      return std::ranges::count(each->checked, stage) > 0;
    };
    if (diverged.empty() ? std::ranges::all_of(all, has_it) : diverged.contains(stage))
      stages.push_back(name_of(stage));
  }
  if (!diverged.empty()) {
    // A run ends at its first divergence, so only the oracles that it reached are named.
    return fmt::format("found a disagreement in {}{}", in_words(stages), describe_oracles(all));
  }
  return fmt::format("compared {}{}{}{}; {}", stages.empty() ? "no whole stage" : in_words(stages),
                     describe_oracles(all), describe_as_written(all), describe_sample(all),
                     describe_resolution(all));
}

}  // namespace twinstep

#pragma once

// What a verdict rests on, and what it does not vouch for.

#include "harness/spec/comparison.h"

#include <map>
#include <optional>
#include <set>

namespace twinstep {

/// What a part of the trainer was judged against, from the most independent to the least.
enum class Oracle : uint8_t { reference, pristine, base, own, none };
constexpr auto names_of(Oracle) { return names("reference", "pristine", "base", "own", "none"); }

enum class TrainerPart : uint8_t { model, objective, optimizer };
constexpr auto names_of(TrainerPart) { return names("model", "objective", "optimizer"); }
inline constexpr std::array kParts{TrainerPart::model, TrainerPart::objective,
                                   TrainerPart::optimizer};

/// A part whose oracle is `own` was taken as written.
struct Oracles {
  Oracle model = Oracle::none;
  Oracle objective = Oracle::none;
  Oracle optimizer = Oracle::none;

  Oracle of(TrainerPart part) const {
    return std::array{model, objective, optimizer}.at(static_cast<size_t>(part));
  }
};

/// Legal, yet very likely a mistake.
struct Warning {
  std::string tensor;  // may be empty
  std::string message;
  std::optional<Cause> cause;

  friend bool operator==(const Warning&, const Warning&) = default;
};

/// What a pass needs, beside agreement.
struct Demands {
  std::optional<std::vector<Stage>> required;  // unset: the command's default
  bool strict = false;                         // no warning
  std::set<TrainerPart> defined;               // that may not be taken as written
  std::set<Cause> accepted;                    // known faults, which are assumed
};

/// As `--require` spells them.
inline std::vector<std::string> required_names(const std::vector<Stage>& stages,
                                               const std::set<TrainerPart>& parts) {
  std::vector<std::string> all;
  all.reserve(stages.size() + parts.size());
  for (const Stage stage : stages) all.push_back(name_of(stage));
  for (const TrainerPart part : parts) all.push_back(name_of(part));
  return all;
}

inline std::vector<std::string> accepted_names(const Demands& demands) {
  std::vector<std::string> all;
  all.reserve(demands.accepted.size());
  for (const Cause cause : demands.accepted) all.push_back(name_of(cause));
  return all;
}

/// Adds the stage or the part of that name. False if there is none.
inline bool require(Demands& demands, const std::string& name) {
  for (const TrainerPart part : kParts) {
    if (name_of(part) != name) continue;
    demands.defined.insert(part);
    return true;
  }
  for (int i = 0; i < static_cast<int>(Stage::crash); ++i) {
    if (name_of(static_cast<Stage>(i)) != name) continue;
    if (!demands.required) demands.required.emplace();
    demands.required->push_back(static_cast<Stage>(i));
    return true;
  }
  return false;
}

/// The default of `check -- COMMAND` and of `gate`.
inline std::vector<Stage> training_stages() { return {Stage::gradient, Stage::update}; }

/// The default of `check --resume`.
inline std::vector<Stage> resume_stages() {
  return {Stage::start, Stage::data, Stage::gradient, Stage::update, Stage::counters};
}

/// Totals over the steps that were sampled.
struct Sampled {
  int64_t tokens = 0;
  int64_t rows = 0;      // the tokens at which row-wise modules were judged,
  int64_t document = 0;  // and those that mix tokens
  int64_t elements = 0;  // of the trained tensors
  int64_t updated = 0;   // those whose update was judged
};

struct Assurance {
  std::vector<Stage> checked;
  /// The other stages, then "STAGE/TENSOR" where a step left one tensor undecided.
  std::vector<std::string> not_checked;
  /// Why a stage was not checked, and what would decide it.
  std::map<Stage, std::string> reasons;
  /// Those of them that had their input, and were compared too coarsely. They stand in the way of a
  /// pass unless other stages are required.
  std::vector<Stage> inconclusive;
  Oracles oracles;
  /// For `gradient` and `update`: a larger relative error of the whole would have failed.
  std::map<Stage, double> resolution;
  /// Where the targets' weights were read: a factor on the gradient that is further from 1 would
  /// have failed.
  std::optional<double> factor_resolution;
  int64_t modules = 0;  // that were judged on their own inputs
  std::optional<Sampled> sampled;
  std::vector<Warning> warnings;
};

}  // namespace twinstep

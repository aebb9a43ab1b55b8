#pragma once

#include "harness/io/enum_names.h"
#include "harness/spec/assurance.h"
#include "harness/spec/base_step.h"
#include "harness/spec/document.h"
#include "harness/spec/flop_count.h"
#include "harness/spec/layout.h"
#include "harness/spec/loop_evidence.h"
#include "harness/spec/module_evidence.h"
#include "harness/spec/optimizer_state.h"
#include "harness/spec/sample.h"
#include "harness/spec/training_spec.h"

#include <memory>
#include <optional>
#include <set>
#include <vector>

namespace twinstep {

/// One amount of work in each FLOP convention (docs/reference/trainer.md).
struct Flops {
  FlopCount needed;
  FlopCount executed;
  FlopCount six_nd;
  FlopCount megatron;
  FlopCount palm;

  Flops& operator+=(const Flops& other);
  friend bool operator==(const Flops&, const Flops&) = default;
};

struct FlopConvention {
  const char* name;
  FlopCount Flops::* count;
};
inline constexpr std::array<FlopConvention, 5> kFlopConventions{{{"needed", &Flops::needed},
                                                                 {"executed", &Flops::executed},
                                                                 {"6nd", &Flops::six_nd},
                                                                 {"megatron", &Flops::megatron},
                                                                 {"palm", &Flops::palm}}};

inline Flops& Flops::operator+=(const Flops& other) {
  for (const auto& [name, count] : kFlopConventions) this->*count += other.*count;
  return *this;
}

/// How far a run has come: totals over all ranks since step 1, and the loss scaler's state.
struct Progress {
  int64_t steps = 0;    // skipped ones too
  int64_t updates = 0;  // the steps that moved the moments and the schedule
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  Flops flops;
  double loss_scale = 1;       // for the next step
  int64_t steps_at_scale = 0;  // updates since the scale last changed

  friend bool operator==(const Progress&, const Progress&) = default;
};

enum class Outcome : uint8_t { updated, no_targets, overflow };
constexpr auto names_of(Outcome) { return names("updated", "no_targets", "overflow"); }

/// What a step reports at no extra cost. A trace may lack what is optional.
struct StepSummary {
  int64_t step = 0;  // from 1
  double lr = 0;
  std::optional<Outcome> outcome;
  std::optional<double> loss;
  std::optional<double> grad_norm;   // before clipping
  std::optional<Progress> progress;  // after the step
};

/// The settings of some tensors in one step, with that step's rate as `lr`.
struct ParameterGroup {
  OptimizerSpec optimizer;
  /// Which update of these tensors this is, from 1. It lags if some steps gave them no gradient.
  std::optional<int64_t> update;
  /// The moments are kept in 8 bits, with one scale for each block of this many elements.
  std::optional<int64_t> state_block;
  /// The algorithm is a guess from the optimizer's settings, so a mismatch alone is no fault.
  bool guessed = false;
  bool unknown = false;  // the reference lacks the algorithm
};

/// A link of the step, computed again by plain code.
struct PlainRun {
  at::Tensor loss_terms;              // [targets] in fp64: each one's share of the loss
  TensorMap tensors;                  // the gradient; or an update's changes to the weights
  std::optional<double> summed_loss;  // where the run has added its terms itself

  double loss() const { return summed_loss ? *summed_loss : loss_terms.sum().item<double>(); }
};

/// One call of a clipping function.
struct Clipping {
  std::vector<std::string> parameters;
  std::optional<double> max_value;  // or else by norm
  double max_norm = 0;
  std::optional<double> norm;  // as that call found it; by default the parameters' Euclidean norm
  bool given_norm = false;     // by the caller, so it is judged
};

/// What the recorder saw of a step beside its tensors (docs/reference/traces.md).
struct Observed {
  Oracle model = Oracle::own;  // that made the plain runs
  Oracle objective = Oracle::reference;
  /// False where the plain runs hold what a header's `maybe_model` and `loss` cannot express.
  bool reference_may_judge = true;
  /// Why the gradient cannot pass. Plain runs may still show it wrong.
  std::string undecided;
  /// The tensors whose gradient is not all in the plain runs.
  std::set<std::string> unexplained;
  std::set<std::string> without_gradient;

  std::optional<double> loss;  // judged after the gradient, which tells more
  double loss_rounding = 0;    // of a loss that was logged with few digits

  std::vector<LossTerm> terms;
  bool declared = false;  // the user has said which mean the loss must be
  bool averaged = true;   // over the ranks, by backward itself; else the script may also sum them
  /// Of a loop that updates by hand: the constants by which it multiplies the gradient meanwhile.
  std::vector<double> update_factors;
  std::set<std::string> unstepped;  // whose optimizer sat this step out
  std::string update_undecided;     // why an optimizer that we cannot define was not replayed
  size_t further_runs = 0;          // of the noise, that the paused script would make if asked

  std::vector<GradientChange> changes;
  /// As backward left it, if the trainer's own code then changed it. Where that did more than
  /// multiply it by constants, this is after those constants and before the rest.
  TensorMap raw_gradient;
  int64_t edits = 0;  // the most in-place operations on one tensor in that change
  std::vector<Clipping> clippings;
  TensorMap applied_gradient;  // as the optimizer got it, if that is not `gradient`

  Layout layout;
  ScriptAccount account;  // for a comparison with another run

  std::vector<Law> laws;
  bool clipped_midway = false;  // a clipping cut the gradient, and a backward pass followed
  bool stale = false;           // a gradient that an optimizer had stepped with was still there
  bool packed = false;          // a row held several documents
  std::string backward_site;
  std::string update_site;

  std::vector<Warning> warnings;
  std::vector<std::string> notices;
};

/// Those of the tensors that are among `parameters`.
inline TensorMap only(const TensorMap& tensors, const std::vector<Parameter>& parameters) {
  TensorMap kept;
  for (const Parameter& parameter : parameters) {
    if (const auto found = tensors.find(parameter.name); found != tensors.end())
      kept.insert(*found);
  }
  return kept;
}

/// The evidence of one step, as the judge gets it from any trainer.
struct StepRecord {
  StepSummary summary;
  std::vector<Document> documents;  // of all ranks, unpacked and unpadded
  double loss_scale = 1;            // of this step, where no script gives it
  // How the work was spread, where that is known. Only hints read these.
  std::optional<int64_t> ranks;
  std::optional<int64_t> micro_batches;  // of the rank that had the most
  /// Our trainer's only: for each micro-batch of any rank, the rows that each of its
  /// `documents` takes: with its padding, and without what it shares with the one before it.
  std::vector<std::vector<int64_t>> rows;

  OptimizerState before;
  TensorMap gradient;  // averaged, unscaled, before clipping
  OptimizerState after;
  std::vector<TensorMap> working_weights;  // by rank: what its next forward pass will read

  /// By tensor. If there are any, a tensor without one sits this step out.
  std::map<std::string, std::shared_ptr<const ParameterGroup>> groups;
  /// In place of the reference's: one in fp64, then others at the subject's precision.
  std::vector<PlainRun> plain_runs;
  /// The same for the update of the tensors whose optimizer the reference may lack.
  std::vector<PlainRun> plain_updates;
  /// In place of the reference, for every stage.
  std::optional<BaseStep> base;
  /// Or else the same step of the run that was not stopped, where this one has resumed.
  std::shared_ptr<const StepRecord> unbroken;
  Observed observed;
  std::vector<ModuleMeasure> modules;  // in the order in which they ran
  SumEvidence summing;
  /// With it, the tensors above hold only some elements of each parameter.
  std::optional<Sample> sample;

  /// A tensor's group, or else `optimizer` at this step's rate.
  ParameterGroup group_of(const std::string& name, const OptimizerSpec& optimizer) const {
    if (const auto found = groups.find(name); found != groups.end()) return *found->second;
    ParameterGroup group{optimizer};
    group.optimizer.lr = summary.lr;
    return group;
  }
  /// The optimizer's input, before any clipping of its own.
  const TensorMap& applied_gradient() const {
    return observed.applied_gradient.empty() ? gradient : observed.applied_gradient;
  }
};

}  // namespace twinstep

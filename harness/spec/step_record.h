#pragma once

#include "harness/io/enum_names.h"
#include "harness/spec/document.h"
#include "harness/spec/flop_count.h"
#include "harness/spec/optimizer_state.h"
#include "harness/spec/training_spec.h"

#include <memory>
#include <optional>
#include <vector>

namespace twinstep {

/// One amount of work in each FLOP convention (docs/counting.md).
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
};

/// The step's loss and gradient, computed plainly by the subject's own model.
struct PlainRun {
  at::Tensor loss_terms;  // [targets] in fp64: each one's share of the loss
  TensorMap gradient;
};

/// The evidence of one step, as the judge gets it from any trainer.
struct StepRecord {
  StepSummary summary;
  std::vector<Document> documents;  // of all ranks, unpacked and unpadded
  double loss_scale = 1;            // of this step, where no script gives it
  // How the work was spread, where that is known. Only hints read these.
  std::optional<int64_t> ranks;
  std::optional<int64_t> micro_batches;  // of the rank that had the most
  /// Our trainer's only: for each micro-batch of any rank, the rows of each document, with padding.
  std::vector<std::vector<int64_t>> rows;

  OptimizerState before;
  TensorMap gradient;  // averaged, unscaled, before clipping
  OptimizerState after;
  std::vector<TensorMap> working_weights;  // by rank: what its next forward pass will read

  /// By tensor. If there are any, a tensor without one sits this step out.
  std::map<std::string, std::shared_ptr<const ParameterGroup>> groups;
  /// In place of the reference's: one in fp64, then others at the subject's precision.
  std::vector<PlainRun> plain_runs;
};

}  // namespace twinstep

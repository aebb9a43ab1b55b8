#pragma once

#include "harness/judge/stages/changes.h"
#include "harness/spec/subject.h"

namespace twinstep {

/// Judges one step of head by the runs of base. The allowances are the usual ones: base in fp64 is
/// the truth, and its other runs are the noise. It refers to its arguments.
class BaseCheck {
 public:
  /// `base` must have its runs. The step began from `weights`.
  BaseCheck(const Subject& subject, const StepRecord& record, const BaseStep& base,
            const TensorMap& weights, Changes head_changes, Changes base_changes)
      : subject_(subject),
        record_(record),
        base_(base),
        weights_(weights),
        head_changes_(std::move(head_changes)),
        base_changes_(std::move(base_changes)) {}

  /// What the scripts' own code did to the weights since the last update gave `earlier`.
  Comparisons compare_start(const TensorMap& earlier) const;
  /// The logged losses, or else those that backward started from. Nothing if one is not known.
  std::optional<Comparison> compare_loss() const;
  /// Before clipping. It is computed once.
  const Comparisons& compare_gradient();
  /// Why its failure may be no fault; empty if it is one.
  std::string gradient_excuse();
  /// What the optimizer got, where that is not what `compare_gradient` has compared.
  Comparisons compare_clipped() const;
  Comparisons compare_update() const;

 private:
  std::vector<PlainRun> runs_of(TensorMap BaseRun::* kind) const;
  Comparisons compare(const TensorMap& found, TensorMap BaseRun::* kind) const;
  bool clips() const;

  const Subject& subject_;
  const StepRecord& record_;
  const BaseStep& base_;
  const TensorMap& weights_;
  std::optional<Comparisons> gradient_;
  // What each script's own code did after backward.
  Changes head_changes_;
  Changes base_changes_;
};

/// Empty if base's runs differ by rounding alone. Otherwise they are neither a truth nor its noise.
std::string how_runs_differ(const BaseStep& base, const Subject& subject);

/// The settings of a tensor's optimizer that differ, such as "lr is 0.1, and base's 0.01".
std::string settings_hint(const ScriptAccount& found, const ScriptAccount& expected,
                          const std::string& tensor, const char* whose);

}  // namespace twinstep

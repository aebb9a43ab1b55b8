#pragma once

// A script's real tokens and FLOPs. They come from a run of their own, since counting is slow.

#include "harness/workflows/gate/paced_script.h"

namespace twinstep {

struct TakenSteps {
  std::vector<ScriptStep> steps;
  Json description;  // as PacedScript gives it
};

/// The steps that follow the first and `skip` more, until `budget` seconds are spent on them.
TakenSteps take_steps(PacedScript script, int64_t skip, int64_t wanted, double budget = INFINITY);

/// Sets the tokens, FLOPs and utilisation of the `timed` steps from those that were `counted`
/// under Measure::work. Without a peak, the processor's is measured. Returns the counted work.
ScriptWork add_counts(ScriptFigures& figures, std::span<const ScriptStep> timed,
                      const TakenSteps& counted, std::optional<double> peak_tflops);

}  // namespace twinstep

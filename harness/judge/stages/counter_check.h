#pragma once

// The stage `counters`: what a trainer says of its own work.

#include "harness/spec/comparison.h"
#include "harness/spec/step_record.h"

namespace twinstep {

Comparison compare_numbers(const std::string& quantity, double found, double expected,
                           double allowed);

/// The running totals after a step, but for `executed`. `earlier` are the true ones before it.
Comparisons compare_totals(const Progress& found, const Progress& expected,
                           const Progress& earlier);

/// The step's micro-batches against the scenario's, and the total of `executed` against the
/// products that they take. `earlier` is the trainer's own total before the step.
Comparisons compare_work(const TrainingSpec& spec, const StepRecord& record, FlopCount executed,
                         FlopCount earlier);

}  // namespace twinstep

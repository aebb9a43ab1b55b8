#pragma once

// Which documents a step takes, and what it does to the counters.

#include "harness/spec/step_record.h"
#include "harness/spec/training_spec.h"

namespace twinstep::reference {

/// The documents of step `step` (from 1). An epoch's last step may be short.
std::vector<Document> documents_of_step(const TrainingSpec& spec, const Corpus& corpus,
                                        int64_t step);

Progress first_progress(const TrainingSpec& spec);

/// The counters after one more step, with every FLOP convention but `executed`.
Progress advance(Progress progress, const TrainingSpec& spec,
                 const std::vector<Document>& documents, FlopCount needed_flops, Outcome outcome);

}  // namespace twinstep::reference

#pragma once

// What is learnt about an incident after its numbers have shown it.

#include "harness/spec/comparison.h"
#include "harness/spec/watching.h"

namespace twinstep {

/// Whether its cause only says which number moved.
bool is_unexplained(const Incident& incident);

/// `control` is the repetition of a usual step. It shows whether this loop's gradient comes out the
/// same again at all, and how nearly.
void explain_by_repetition(Incident& incident, const Repetition& repetition,
                           const std::optional<Repetition>& control);
void explain_by_recovery(Incident& incident);
/// A failure of that step, which is the incident's or follows it.
void explain_by_failure(Incident& incident, int64_t step, const Comparison& failure);
/// `finding` says which part of the computation is right.
void vouch_for(Incident& incident, std::string finding);

}  // namespace twinstep

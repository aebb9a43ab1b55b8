#pragma once

#include "harness/input/trace/trace.h"
#include "harness/io/observer.h"
#include "harness/io/out_of_memory.h"
#include "harness/io/paging.h"
#include "harness/result/result.h"

namespace twinstep {

/// The folder of a trace that holds the resumed run's.
inline constexpr const char* kResumedTrace = "resumed";

/// Has a paused script make that plain run of its last step. Throws RunError if it does not.
using AskForRun = std::function<void(size_t run)>;

/// Judges the steps in a trace's folder by whatever its header names. They may still be coming.
class TraceCheck {
 public:
  /// `demands` add to the trace's own.
  TraceCheck(const Path& folder, Demands demands);

  bool has_next_step() const;
  /// False once a step has failed.
  bool judge_next_step(const AskForRun& ask = {});
  /// Deletes the tensors of the step that was last judged.
  void remove_last_step() const;
  /// Judges the steps that are left.
  ScenarioResult finish(Observer& observer);

 private:
  bool judge_step(const StepRecord& record, const AskForRun& ask);
  /// Throws RunError, with an estimate, if `work` runs out of memory.
  void within_memory(const std::function<void()>& work) const;

  double bytes_at_start_ = mapped_bytes();
  Paging paging_;
  Trace trace_;
  Demands demands_;
  Judge judge_;
  ScenarioResult result_;
  int64_t next_step_;
};

}  // namespace twinstep

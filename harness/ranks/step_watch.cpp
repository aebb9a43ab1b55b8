#include "harness/ranks/step_watch.h"

namespace twinstep {

void StepWatch::set_timeout(double seconds) {
  const std::scoped_lock lock(mutex_);
  timeout_seconds_ = seconds;
}

void StepWatch::begin_command(bool must_move_on) {
  const std::scoped_lock lock(mutex_);
  command_ = micro_batch_ = {};
  micro_batches_.reset();
  if (must_move_on) micro_batches_ = 0;
}

void StepWatch::begin_micro_batch() {
  const std::scoped_lock lock(mutex_);
  micro_batch_ = {};
  if (micro_batches_) ++*micro_batches_;
}

Json StepWatch::report() const {
  const std::scoped_lock lock(mutex_);
  Json fields{{"timed_out",
               looks_like_timeout(command_.seconds(), micro_batch_.seconds(), timeout_seconds_)}};
  if (micro_batches_) fields["micro_batches"] = *micro_batches_;
  return fields;
}

}  // namespace twinstep

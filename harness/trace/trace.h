#pragma once

#include "harness/contract/files.h"
#include "harness/contract/json.h"
#include "harness/judge/subject.h"

namespace twinstep {

/// A folder of steps recorded from any trainer (docs/traces.md). Throws InputError.
class Trace {
 public:
  /// Reads trace.json and finds the steps. They are read one at a time.
  explicit Trace(const Path& folder);

  std::string name() const { return std::filesystem::canonical(folder_).filename(); }
  const Subject& subject() const { return subject_; }
  const std::string& producer() const { return producer_; }
  const std::vector<std::string>& notices() const { return notices_; }
  int64_t steps() const { return steps_; }

  /// `step` counts from 1.
  StepRecord read_step(int64_t step) const;

 private:
  Path step_file(int64_t step, const char* extension) const;
  void read_header();
  void find_steps();
  void read_step_json(StepRecord& record) const;
  void read_step_tensors(StepRecord& record) const;

  Path folder_;
  Subject subject_;
  std::string producer_;
  std::vector<std::string> notices_;
  int64_t steps_ = 0;
};

}  // namespace twinstep

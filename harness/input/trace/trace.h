#pragma once

#include "harness/io/files.h"
#include "harness/io/settings.h"
#include "harness/judge/judge.h"

namespace twinstep {

/// A folder of steps recorded from any trainer (docs/traces.md). Throws InputError.
class Trace {
 public:
  /// Reads trace.json and finds the steps. They are read one at a time.
  explicit Trace(const Path& folder);

  std::string name() const { return std::filesystem::canonical(folder_).filename(); }
  const Subject& subject() const { return subject_; }
  /// Reads the data set, if the trace has one.
  Declared declared() const;
  const std::string& producer() const { return producer_; }
  const std::vector<std::string>& notices() const { return notices_; }
  /// The run in a few words, if the recorder gave them.
  const std::optional<std::string>& setup() const { return setup_; }
  /// As the header has it.
  const Json& optimizer() const { return optimizer_; }
  /// The stages that the recording command required, and whether it was strict.
  const Demands& demands() const { return demands_; }

  int64_t first_step() const { return declared_.steps_before + 1; }
  /// The number of the last.
  int64_t steps() const { return last_step_; }
  StepRecord read_step(int64_t step) const;

  /// The size of the largest step's tensors.
  double largest_step_bytes() const { return largest_step_bytes_; }

 private:
  Path step_file(int64_t step, const char* extension) const;
  void read_header();
  void try_model(Settings config);
  void find_steps();
  void find_parameters();
  void read_step_json(StepRecord& record) const;
  void read_documents(Settings& step, StepRecord& record) const;
  void read_groups(Settings groups, StepRecord& record) const;
  void read_observed(Settings table, StepRecord& record) const;
  std::vector<std::string> read_names(Settings& table, const std::string& key) const;
  void require_first_slots(const StepRecord& record, const Path& file) const;
  void read_step_tensors(StepRecord& record) const;
  void choose_oracle(StepRecord& record) const;
  void check_plain_runs(const StepRecord& record, const Path& file) const;
  int64_t vocab_size() const {
    return subject_.knows_model ? subject_.model.vocab_size : INT32_MAX;
  }

  Path folder_;
  Subject subject_;
  Declared declared_;
  Demands demands_;
  Json optimizer_;                   // as the header has it
  std::vector<std::string> frozen_;  // globs
  std::map<std::string, std::vector<int64_t>> shapes_;
  std::string producer_;
  std::optional<std::string> setup_;
  std::vector<std::string> notices_;
  bool prefers_reference_ = false;  // `maybe_model` is known, so the stored plain runs are not used
  int64_t last_step_ = 0;
  double largest_step_bytes_ = 0;
};

/// Reads a JSON file of a trace, and checks its unknown fields.
Settings read_trace_settings(const Path& file);
void refuse_slips(Settings& settings);
/// The table `observed`. It is empty where that key holds a field of the producer's own.
Settings observed_table(Settings& settings);

}  // namespace twinstep

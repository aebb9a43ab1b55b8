#pragma once

#include "harness/io/files.h"
#include "harness/io/settings.h"
#include "harness/judge/judge.h"

namespace twinstep {

/// The fields of a trace's document. Any other is the trainer's own, and changes nothing.
inline std::set<std::string> trace_document_fields() {
  return {"input_ids", "labels", "attention_mask"};
}

/// What a trace's steps are compared with: definitions, the runs of a base script in its folders
/// base0, base1, ..., or the trace of a resumed run in its folder `resumed`.
enum class Against : uint8_t { definition, base, resume };
constexpr auto names_of(Against) { return names("definition", "base", "resume"); }

/// A folder of steps recorded from any trainer (docs/reference/traces.md). Throws InputError.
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

  Against against() const { return against_; }
  /// The model's config.json where another run is its oracle, if it has one.
  const Json& config() const { return config_; }
  const Path& folder() const { return folder_; }

  int64_t first_step() const { return declared_.steps_before + 1; }
  /// The number of the last.
  int64_t steps() const { return last_step_; }
  StepRecord read_step(int64_t step) const;
  /// All but the tensors and base's runs.
  StepRecord read_step_without_tensors(int64_t step) const;

  /// What was tested, as the recorder describes it. May be empty.
  const Json& tested() const { return tested_; }
  Path step_file(int64_t step, const char* extension) const;
  /// Holds a plain run of that step which the judge has asked for.
  Path answer_file(int64_t step, size_t run) const;
  /// Whether its recorder read the operators that ran, which releases up to 0.3.0 did not.
  bool has_operators() const { return has_operators_; }

 private:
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
  void read_taps(StepRecord& record, TensorMap& tensors) const;
  BaseStep read_base_step(StepRecord& record) const;
  BaseRun read_base_run(const Path& stem) const;
  void choose_oracle(StepRecord& record) const;
  void check_plain_runs(const StepRecord& record, const Path& file) const;
  int64_t vocab_size() const {
    return subject_.knows_model ? subject_.model.vocab_size : INT32_MAX;
  }

  Path folder_;
  Subject subject_;
  Declared declared_;
  Demands demands_;
  Against against_ = Against::definition;
  Json config_;
  Json tested_;
  Json optimizer_;                   // as the header has it
  std::vector<std::string> frozen_;  // globs
  std::map<std::string, std::vector<int64_t>> shapes_;
  std::string producer_;
  std::optional<std::string> setup_;
  std::vector<std::string> notices_;
  bool prefers_reference_ = false;  // `maybe_model` is known, so the stored plain runs are not used
  bool has_operators_ = false;
  int64_t last_step_ = 0;
};

Path base_run_folder(const Path& trace, size_t run);
/// Its `reason` says why base could not run in fp64.
Path base_failure_file(const Path& trace);

/// Reads a JSON file of a trace, and checks its unknown fields.
Settings read_trace_settings(const Path& file);
void refuse_slips(Settings& settings);
std::optional<double> reported_number(Settings& step, const std::string& key);
ScriptAccount read_account(Settings& table);
/// The table `observed`. It is empty where that key holds a field of the producer's own.
Settings observed_table(Settings& settings);

}  // namespace twinstep

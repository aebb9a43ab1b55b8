#pragma once

#include "harness/input/scenario/scenario.h"
#include "harness/io/process/line_process.h"
#include "harness/timing/timed_trainer.h"

namespace twinstep {

/// A third party's trainer: a shell command that gets a line of JSON on stdin for each step, and
/// answers with one on stdout (docs/reference/commands.md, "bench").
class Peer final : public TimedTrainer {
 public:
  /// `model` is a folder with the config and the first weights, as transformers loads them.
  Peer(std::string name, const std::string& command, const Scenario& scenario, const Corpus& corpus,
       Path model, int threads);

  void warm_up() override;
  StepReport step() override;
  void rest() override;
  std::optional<int64_t> peak_resident_bytes() override { return peak_resident_bytes_; }

  /// Its answer to the first line: the versions of its libraries, or whatever else it tells.
  const Json& about() const { return about_; }

 private:
  Json documents_of_next_step() const;

  std::string name_;
  const Scenario& scenario_;
  const Corpus& corpus_;
  Path model_;
  int threads_;
  LineProcess process_;
  int64_t steps_ = 0;
  int64_t updates_ = 0;
  Json about_;
  std::optional<int64_t> peak_resident_bytes_;
};

}  // namespace twinstep

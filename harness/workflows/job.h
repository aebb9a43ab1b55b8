#pragma once

#include "harness/input/data/dataset.h"
#include "harness/input/scenario/scenario.h"
#include "harness/result/result.h"
#include "harness/spec/trainer.h"
#include "harness/workflows/scenario_request.h"

namespace twinstep {

/// A scenario whose files have all been read and checked, so that bad input stops a command before
/// anything runs.
struct Job {
  Job(const Path& file, const ScenarioRequest& request);
  explicit Job(Scenario loaded, Ranks* launched = nullptr);

  /// A result with what is known beforehand.
  ScenarioResult blank_result(std::string command) const;

  /// Why the scenario's device is not to be had here, if it is not.
  std::optional<std::string> missing_device() const;

  /// An estimate of the host memory that its ranks take on this machine.
  double ranks_bytes() const;
  /// An estimate of the reference's activations, at `bytes_each` a value. It grows with the square
  /// of the documents' length.
  double reference_activation_bytes(double bytes_each) const;
  /// Throws RunError, with the estimate, if the ranks and `extra_bytes` cannot fit this machine.
  void require_memory(double extra_bytes) const;

  /// The threads of all ranks together, at most the cores. The reference is timed on as many.
  int total_threads() const;

  /// Whether the script restarts or kills ranks.
  bool interrupts_ranks() const;

  Scenario scenario;
  std::unique_ptr<Dataset> dataset;
  WeightSource first_weights;
  Ranks* launched;
};

/// "llama bf16, 2 ranks, ZeRO-2 offload"
std::string describe_setup(const TrainingSpec& training);

}  // namespace twinstep

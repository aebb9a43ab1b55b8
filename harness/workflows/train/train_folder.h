#pragma once

#include "harness/workflows/job.h"
#include "optimized/checkpoint/store.h"

namespace twinstep {

/// The --out folder of `train`: checkpoints, log.jsonl, and at the end the model.
class TrainFolder {
 public:
  /// Creates and locks it. Throws InputError if another run is using it, or if training there
  /// would overwrite files that are not this run's.
  TrainFolder(const Path& folder, const Job& job);
  TrainFolder(const TrainFolder&) = delete;
  TrainFolder& operator=(const TrainFolder&) = delete;
  ~TrainFolder();

  const optimized::CheckpointStore& store() const { return *store_; }

  /// Drops the log's lines after step `steps`, which are about to be written again. Returns the
  /// last loss that stays.
  std::optional<double> rewind_log(int64_t steps);
  void log(const Json& line);

 private:
  void refuse_foreign_files() const;

  Path folder_;
  std::unique_ptr<optimized::CheckpointStore> store_;
  int lock_ = -1;
};

}  // namespace twinstep

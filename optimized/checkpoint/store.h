#pragma once

#include "harness/io/errors.h"
#include "optimized/checkpoint/checkpoint.h"

namespace twinstep::optimized {

/// The folder holds another run's checkpoint.
struct ForeignCheckpoint : InputError {
  ForeignCheckpoint(const InputError& error, std::string key)
      : InputError(error), key(std::move(key)) {}
  std::string key;  // the first of the identity that differs
};

/// The checkpoints of one run, in one folder. A checkpoint gets its name, checkpoint-STEP, only
/// when it is whole and on disk, and older ones are removed only after that. So a kill or a full
/// disk at any moment loses nothing but the steps since the last one.
class CheckpointStore {
 public:
  /// `identity` is what must be the same for a checkpoint to be this run's.
  CheckpointStore(Path folder, Json identity);
  virtual ~CheckpointStore() = default;

  /// Collective; only the `writer` touches the folder. Keeps the newest `keep` checkpoints.
  virtual void save(RankTrainer& trainer, bool writer, int64_t keep, const OnFile& on_file) const;
  void save(RankTrainer& trainer, bool writer, int64_t keep) const {
    save(trainer, writer, keep, {});
  }

  /// The newest checkpoint that is whole. Newer, damaged ones get a line in `notices` and are
  /// renamed to *.damaged. Throws InputError, and changes nothing, if the folder holds another
  /// run's checkpoint or only damaged ones.
  virtual std::optional<Checkpoint> recover(std::vector<std::string>& notices) const;

  /// Given a checkpoint's identity and a key at which it differs: whether that is no obstacle. It
  /// may add a line to the notices.
  using Waiver = std::function<bool(const Json& stored, const std::string& key,
                                    std::vector<std::string>& notices)>;
  void set_waiver(Waiver waiver) { waiver_ = std::move(waiver); }

  const Path& folder() const { return folder_; }
  const Json& identity() const { return identity_; }
  bool holds_checkpoints() const { return !newest_first().empty(); }

 protected:
  std::vector<Path> newest_first() const;
  Path path_of(int64_t step) const;

 private:
  /// Returns the waiver's notices.
  std::vector<std::string> require_same_run(const Checkpoint& checkpoint) const;

  Path folder_;
  Json identity_;
  Waiver waiver_;
};

}  // namespace twinstep::optimized

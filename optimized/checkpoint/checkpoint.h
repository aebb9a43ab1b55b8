#pragma once

// One checkpoint: a folder of safetensors files and a manifest, checkpoint.json, that holds the
// counters and every checksum. Tensors are stored whole and by name, so any number of ranks at any
// stage can read them. docs/reference/trainer.md has the format.

#include "harness/io/files.h"
#include "harness/spec/step_record_json.h"
#include "optimized/trainer.h"

namespace twinstep::optimized {

/// A checkpoint that is not as it was written. The message names the file.
class DamagedCheckpoint : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Called on the writer after each file of tensors.
using OnFile = std::function<void()>;

/// Collective. Only the `writer` touches `folder`, which must exist. `identity` says what run
/// this is; it is stored, and not interpreted.
void write_checkpoint(const Path& folder, RankTrainer& trainer, const Json& identity, bool writer,
                      const OnFile& on_file = {});

class Checkpoint {
 public:
  /// Reads and checks the manifest. Throws DamagedCheckpoint, or InputError for a newer format.
  explicit Checkpoint(Path folder);

  const Path& folder() const { return folder_; }
  const Json& identity() const { return manifest_.at("identity"); }
  Progress progress() const { return manifest_.at("progress").get<Progress>(); }

  /// Reads every file, and throws DamagedCheckpoint if one's checksum differs.
  void verify() const;
  Start start() const;

 private:
  Path folder_;
  Json manifest_;
};

}  // namespace twinstep::optimized

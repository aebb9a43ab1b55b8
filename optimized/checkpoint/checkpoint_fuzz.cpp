#include "harness/io/sha256.h"
#include "harness/testing/fuzz.h"
#include "optimized/checkpoint/store.h"

// The bytes are the manifest. A fuzzer would never find its checksum, so that is put right.
void twinstep::fuzz(std::string_view bytes) {
  Json manifest = parse_json(bytes, "input");
  if (manifest.is_object()) {
    manifest.erase("sha256");
    const std::string checksum = Sha256().add(to_text(manifest)).finish();
    manifest["sha256"] = checksum;
  }
  const Path file = fuzz_file("checkpoint-0000000001/checkpoint.json", to_text(manifest));
  const optimized::CheckpointStore store(file.parent_path().parent_path(), {{"seed", 1}});
  std::vector<std::string> notices;
  if (const auto checkpoint = store.recover(notices)) {
    checkpoint->start().state.weights({"model.norm.weight", {4}, {}});
  }
}

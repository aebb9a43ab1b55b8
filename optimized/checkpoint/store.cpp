#include "optimized/checkpoint/store.h"

#include "harness/io/errors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

namespace twinstep::optimized {
namespace {

namespace fs = std::filesystem;

// Ten digits: they sort as text, and transformers' checkpoint-500 is not taken for one of ours.
constexpr const char* kNameGlob = "checkpoint-[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]";
constexpr const char* kUnfinished = "checkpoint.partial";

void set_aside(const Path& checkpoint) {
  Path target = checkpoint.string() + ".damaged";
  for (int copy = 2; fs::exists(target); ++copy) {
    target = fmt::format("{}.damaged-{}", checkpoint.string(), copy);
  }
  fs::rename(checkpoint, target);
}

// The options of a model or a loss are written only when they are on. Any other key that one
// identity lacks was added by a later version, and says nothing of the run.
bool differ_at(const std::string& pointer, const Json& stored, const Json& wanted) {
  if (stored.contains(pointer) && wanted.contains(pointer))
    return stored[pointer] != wanted[pointer];
  if (!pointer.starts_with("/model/") && !pointer.starts_with("/loss/")) return false;
  const Json& value = (stored.contains(pointer) ? stored : wanted)[pointer];
  return !value.is_null() && value != false && value != "unset";
}

}  // namespace

CheckpointStore::CheckpointStore(Path folder, Json identity)
    : folder_(std::move(folder)), identity_(std::move(identity)) {}

Path CheckpointStore::path_of(int64_t step) const {
  return folder_ / fmt::format("checkpoint-{:010}", step);
}

std::vector<Path> CheckpointStore::newest_first() const {
  std::vector<Path> checkpoints;
  for (const Path& path : fs::directory_iterator(folder_)) {
    if (glob_matches(kNameGlob, path.filename())) checkpoints.push_back(path);
  }
  std::ranges::sort(checkpoints, std::greater());
  return checkpoints;
}

void CheckpointStore::save(RankTrainer& trainer, bool writer, int64_t keep,
                           const OnFile& on_file) const {
  const Path unfinished = folder_ / kUnfinished;
  if (!writer) {
    write_checkpoint(unfinished, trainer, identity_, /*writer=*/false);
    return;
  }
  try {
    fs::remove_all(unfinished);
    fs::create_directory(unfinished);
    write_checkpoint(unfinished, trainer, identity_, /*writer=*/true, on_file);
    fs::rename(unfinished, path_of(trainer.progress().steps));
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(unfinished, ignored);
    throw RunError("step {} could not be saved: {}. Earlier checkpoints are kept",
                   trainer.progress().steps, message_of(error));
  }
  sync_folder(folder_);

  const std::vector<Path> checkpoints = newest_first();
  for (const Path& old : checkpoints | std::views::drop(keep)) {
    fs::rename(old, unfinished);  // so that a kill leaves no half of a checkpoint
    fs::remove_all(unfinished);
  }
}

std::vector<std::string> CheckpointStore::require_same_run(const Checkpoint& checkpoint) const {
  const Json stored = checkpoint.identity().flatten();
  const Json wanted = identity_.flatten();
  Json either = wanted;
  either.update(stored);
  std::vector<std::string> notices;
  for (const auto& [pointer, value] : either.items()) {
    if (!differ_at(pointer, stored, wanted)) continue;
    std::string key = pointer.substr(1);
    std::ranges::replace(key, '/', '.');
    if (waiver_ && waiver_(checkpoint.identity(), key, notices)) continue;
    const InputError error(
        "{}: this is another scenario's checkpoint: {} is {} there, and {} here; use "
        "another folder, or that scenario",
        checkpoint.folder().string(), key, to_text(stored.value(pointer, Json("unset"))),
        to_text(wanted.value(pointer, Json("unset"))));
    throw ForeignCheckpoint(error, key);
  }
  return notices;
}

std::optional<Checkpoint> CheckpointStore::recover(std::vector<std::string>& notices) const {
  std::vector<Path> damaged;
  std::vector<std::string> reasons;
  for (const Path& path : newest_first()) {
    try {
      Checkpoint checkpoint(path);
      const std::vector<std::string> waived = require_same_run(checkpoint);
      checkpoint.verify();
      for (size_t i = 0; i < damaged.size(); ++i) {
        set_aside(damaged[i]);
        notices.push_back(fmt::format("{} is damaged and was set aside: {}",
                                      damaged[i].filename().string(), reasons[i]));
      }
      notices.insert(notices.end(), waived.begin(), waived.end());
      return checkpoint;
    } catch (const DamagedCheckpoint& damage) {
      damaged.push_back(path);
      reasons.emplace_back(damage.what());
    }
  }
  if (damaged.empty()) return std::nullopt;
  throw InputError(
      "{}: every checkpoint there is damaged ({}); restore one, or move them away to "
      "start again from step 1",
      folder_.string(), fmt::join(reasons, "; "));
}

}  // namespace twinstep::optimized

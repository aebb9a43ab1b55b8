#include "optimized/checkpoint/checkpoint.h"

#include "harness/io/errors.h"
#include "harness/io/safetensors.h"
#include "harness/io/sha256.h"
#include "harness/io/version.h"

namespace twinstep::optimized {
namespace {

constexpr const char* kFormat = "twinstep-checkpoint/1";
constexpr const char* kManifest = "checkpoint.json";
constexpr uint64_t kLargestCount = uint64_t{1} << 62;  // leaves room to count on

std::string sha256_of_file(const Path& path) {
  std::ifstream file = open_input(path);
  Sha256 hash;
  std::string block(1 << 20, '\0');
  while (file.read(block.data(), std::ssize(block)) || file.gcount() > 0) {
    hash.add({block.data(), static_cast<size_t>(file.gcount())});
  }
  return hash.finish();
}

// Of the manifest without this field. Every format version must keep this rule, since it is what
// tells a damaged manifest from a newer one.
std::string checksum_of(Json manifest) {
  manifest.erase("sha256");
  return Sha256().add(to_text(manifest)).finish();
}

// A checksum shows that a manifest is whole, not that this program wrote it.
bool has_its_fields(const Json& manifest) {
  try {
    const Json& files = manifest.at("files");
    const auto is_beside_it = [](const auto& file) {
      return Path(file.key()).filename() == file.key();
    };
    const Json& progress = manifest.at("progress");
    for (const auto& [name, value] : progress.items()) {
      const bool is_count = value.is_number_unsigned() && value.get<uint64_t>() <= kLargestCount;
      if (!is_count && name != "flops" && name != "loss_scale") return false;
    }
    std::ignore = progress.get<Progress>();
    return manifest.contains("identity") && files.is_object() &&
           std::all_of(files.items().begin(), files.items().end(), is_beside_it);
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void write_checkpoint(const Path& folder, RankTrainer& trainer, const Json& identity, bool writer,
                      const OnFile& on_file) {
  Json manifest{{"format", kFormat},
                {"version", version()},
                {"identity", identity},
                {"progress", trainer.progress()},
                {"files", Json::object()}};
  trainer.for_each_bucket([&](const OptimizerState& state) {
    if (!writer) return;
    const std::string name = fmt::format("state-{:04}.safetensors", manifest["files"].size());
    write_safetensors(folder / name, state.flattened());
    manifest["files"][name] = sha256_of_file(folder / name);
    if (on_file) on_file();
  });
  if (!writer) return;
  manifest["sha256"] = checksum_of(manifest);
  write_atomically(folder / kManifest, {to_text(manifest, 1), "\n"});
}

Checkpoint::Checkpoint(Path folder) : folder_(std::move(folder)) {
  const std::string file = (folder_ / kManifest).string();
  try {
    manifest_ = parse_json(read_text(file), file);
  } catch (const InputError&) {
    throw DamagedCheckpoint(file + " is missing or unreadable");
  }
  if (!manifest_.is_object() || manifest_.value("sha256", Json()) != checksum_of(manifest_)) {
    throw DamagedCheckpoint(file + " does not match its checksum");
  }
  if (manifest_["format"] != kFormat) {
    throw InputError("{}: the format is {}, and this version reads {}; use a newer Twinstep", file,
                     to_text(manifest_["format"]), kFormat);
  }
  if (!has_its_fields(manifest_)) throw DamagedCheckpoint(file + " has a missing or invalid field");
}

void Checkpoint::verify() const {
  for (const auto& [name, checksum] : manifest_.at("files").items()) {
    const Path file = folder_ / name;
    if (!std::filesystem::is_regular_file(file))
      throw DamagedCheckpoint(file.string() + " is missing");
    if (checksum != sha256_of_file(file)) {
      throw DamagedCheckpoint(file.string() + " does not match its checksum");
    }
  }
}

Start Checkpoint::start() const {
  const auto files = std::make_shared<std::vector<SafetensorsFile>>();
  for (const auto& [name, checksum] : manifest_.at("files").items())
    files->emplace_back(folder_ / name);
  const auto read = [files, folder = folder_](const std::string& part, const Parameter& parameter) {
    const std::string name = part + "/" + parameter.name;
    for (const SafetensorsFile& file : *files) {
      if (file.contains(name)) return file.read(name);
    }
    throw InputError("{}: holds no {}; it is another model's checkpoint", folder.string(), name);
  };
  return {{.weights = std::bind_front(read, "weights"), .slots = read}, progress()};
}

}  // namespace twinstep::optimized

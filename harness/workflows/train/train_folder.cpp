#include "harness/workflows/train/train_folder.h"
#include "harness/ranks/assembly.h"

#include "harness/input/scenario/training_config.h"
#include "harness/io/errors.h"
#include "harness/io/safetensors.h"
#include "harness/io/sha256.h"
#include "harness/spec/families/model_config.h"
#include "harness/workflows/train/data_reading.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>

namespace twinstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLog = "log.jsonl";

// What decides the weights. How the work is spread (ranks, stage, packing, device) may change when
// the run resumes, and so may `steps`, to train further.
Json identity_of(const Job& job) {
  const TrainingSpec& training = job.scenario.training;
  Json optimizer = optimizer_json(training.optimizer);
  optimizer["no_decay"] = to_text(optimizer["no_decay"]);
  optimizer.emplace("clip_norm", "unset");
  Json model = model_config_json(training.model);
  model.emplace("pad_token_id", "unset");
  Sha256 first_weights;
  for (const Parameter& parameter : parameters_of(training.model)) {
    if (job.scenario.model_path)
      first_weights.add(bytes_of(job.first_weights(parameter).contiguous()));
  }
  return {{"seed", training.seed},
          {"fault", job.scenario.fault},
          {"precision", name_of(training.precision)},
          {"model", model},
          {"first_weights", job.scenario.model_path ? first_weights.finish() : "seeded"},
          {"data",
           {{"fingerprint", job.dataset->fingerprint()},
            {"reading", kDataReading},
            {"shuffle", training.shuffle}}},
          {"batch", {{"documents", training.batch.documents}}},
          {"loss", loss_json(training)},
          {"optimizer", optimizer}};
}

bool is_log_line(const Json& line) {
  return line.is_object() && line.contains("flops") && line.value("step", Json()).is_number();
}

}  // namespace

TrainFolder::TrainFolder(const Path& folder, const Job& job)
    : folder_(folder), store_(assemble_store(job.scenario, folder, identity_of(job))) {
  store_->set_waiver(waive_earlier_reading(job.scenario));
  std::error_code error;
  if (fs::exists(folder, error) && !fs::is_directory(folder, error)) {
    throw InputError("--out {}: that is a file; name a folder", folder.string());
  }
  fs::create_directories(folder, error);
  if (error) throw RunError("--out {}: cannot create it ({})", folder.string(), error.message());
  refuse_foreign_files();
  lock_ = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    throw InputError("--out {}: another run is training there; wait for it, or name another folder",
                     folder.string());
  }
  for (const Path& file : fs::directory_iterator(folder)) {  // what a kill cut short
    for (const std::string name : {kLog, "config.json", "model.safetensors"}) {
      if (glob_matches(name + ".[0-9]*.partial", file.filename())) fs::remove(file);
    }
  }
}

TrainFolder::~TrainFolder() { close(lock_); }

void TrainFolder::refuse_foreign_files() const {
  if (store_->holds_checkpoints()) return;
  std::string first_line;
  std::ifstream log(folder_ / kLog);
  // Before its first checkpoint a run leaves only its log, whose last line may be torn.
  const bool foreign_log =
      std::getline(log, first_line) && !log.eof() &&
      !is_log_line(Json::parse(first_line, nullptr, /*allow_exceptions=*/false));
  for (const std::string name : {kLog, "config.json", "model.safetensors"}) {
    if (name == kLog ? !foreign_log : !fs::exists(folder_ / name)) continue;
    throw InputError(
        "--out {}: holds a {} and no checkpoint, and training would overwrite it; name "
        "another folder",
        folder_.string(), name);
  }
}

std::optional<double> TrainFolder::rewind_log(int64_t steps) {
  std::optional<double> loss;
  std::ifstream file(folder_ / kLog);
  uintmax_t kept_bytes = 0;
  for (std::string text; std::getline(file, text) && !file.eof(); kept_bytes += text.size() + 1) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!is_log_line(line)) continue;
    if (line["step"] > steps) break;
    if (line.value("loss", Json()).is_number()) loss = line["loss"].get<double>();
  }
  if (file.is_open()) fs::resize_file(folder_ / kLog, kept_bytes);
  return loss;
}

void TrainFolder::log(const Json& line) {
  std::ofstream file(folder_ / kLog, std::ios::app);
  if (!(file << to_text(line) << '\n' << std::flush)) {
    throw RunError("{}: cannot write it ({})", (folder_ / kLog).string(), std::strerror(errno));
  }
}

}  // namespace twinstep

#include "harness/workflows/train/data_reading.h"

#include "harness/input/data/dataset.h"

namespace twinstep {
namespace {

// A file's fingerprint is a hash of its documents, which cannot tell a new reading from new data.
// That of seeded documents spells out their keys, and only one default has ever moved: 0.2.0 kept
// data.max_length within a sliding window.
bool may_be_same_data(const Scenario& scenario, const std::string& fingerprint) {
  if (scenario.data.path) return !fingerprint.starts_with("seeded/");
  const TrainingSpec& training = scenario.training;
  DataSpec data = scenario.data;
  data.max_length = training.model.layers.at(0).attention.window.value_or(data.max_length);
  return data.max_length < scenario.data.max_length &&
         seeded_dataset(data, training.model.vocab_size, training.seed)->fingerprint() ==
             fingerprint;
}

}  // namespace

optimized::CheckpointStore::Waiver waive_earlier_reading(const Scenario& scenario) {
  return [scenario](const Json& stored, const std::string& key, std::vector<std::string>& notices) {
    if (stored.value("/data/reading"_json_pointer, Json(0)) >= kDataReading) return false;
    if (key != "data.fingerprint") return key == "data.reading";
    if (!may_be_same_data(scenario, stored.value("/data/fingerprint"_json_pointer, "")))
      return false;
    notices.emplace_back(
        "an earlier release began this run on other documents: it read the data differently, or "
        "the data has changed. The run goes on from its weights, moments and counts, on the data "
        "as it is read today");
    return true;
  };
}

}  // namespace twinstep

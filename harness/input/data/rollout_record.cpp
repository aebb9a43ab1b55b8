#include "harness/input/data/rollout_record.h"

#include "harness/io/errors.h"

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

constexpr double kLargestLogProb = 1e-3;  // an engine's rounding may carry one past 0

float advantage_of(const Record& record) {
  if (!record.filled("advantage")) {
    throw InputError("{}: policy_gradient needs an advantage in each record, and this has {}",
                     record.where, record.field_names());
  }
  // A table's cells are text.
  const Json& field = record["advantage"];
  const Json value =
      field.is_string() ? Json::parse(field.get<std::string>(), nullptr, /*allow_exceptions=*/false)
                        : field;
  if (value.is_number() && std::isfinite(value.get<float>())) return value;
  throw InputError("{}: advantage is {}; it must be one finite number, such as -0.5", record.where,
                   abbreviated(field));
}

std::vector<float> old_log_probs_of(const Record& record, int64_t targets) {
  const Json values = record.structure("old_log_probs");
  if (!values.is_array()) {
    throw InputError("{}: old_log_probs is {}; it must be an array of numbers", record.where,
                     abbreviated(values));
  }
  if (std::ssize(values) != targets) {
    throw InputError(
        "{}: {} old_log_probs for {} targets; give one for each token that is trained on, and none "
        "for the prompt",
        record.where, values.size(), targets);
  }
  std::vector<float> numbers;
  for (const Json& each : values) {
    if (!each.is_number() || !std::isfinite(each.get<float>()) || each > kLargestLogProb) {
      throw InputError(
          "{}: old_log_probs[{}] is {}; it must be the logarithm of a probability: finite, and at "
          "most 0",
          record.where, numbers.size(), abbreviated(each));
    }
    numbers.push_back(each);
  }
  return numbers;
}

// Without them every ratio is 1, so they must not go unread under a name such as `old_logps`.
void refuse_other_log_probs(const Record& record, const DataSpec& spec) {
  for (const std::string& name : record.other_names) {
    std::string letters = lower_case(name);
    if (std::ranges::count(spec.ignore_fields, letters, lower_case) > 0) continue;
    std::erase_if(letters, [](char c) { return c < 'a' || c > 'z'; });
    if (letters.find("logp") != std::string::npos)
      record.refuse(name, "looks like log-probabilities, which are read only as old_log_probs");
  }
}

}  // namespace

void add_rollout(const Record& record, const DataSpec& spec, std::vector<Document>& documents) {
  const float advantage = advantage_of(record);
  int64_t targets = 0;
  for (Document& document : documents) {
    document.advantage = advantage;
    targets += document.targets();
  }
  if (!record.has("old_log_probs")) refuse_other_log_probs(record, spec);
  if (!record.filled("old_log_probs")) return;
  const std::vector<float> all = old_log_probs_of(record, targets);
  auto next = all.begin();
  for (Document& document : documents) {
    document.old_log_probs.assign(next, next + document.targets());
    next += document.targets();
  }
}

}  // namespace twinstep

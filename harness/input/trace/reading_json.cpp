#include "harness/input/trace/reading_json.h"

namespace twinstep {
namespace {

template <typename Value>
std::optional<Value> field_of(const Json& table, const char* key) {
  const auto found = table.find(key);
  if (found == table.end() || found->is_null()) return std::nullopt;
  if constexpr (std::is_same_v<Value, double>) {
    return number_from_json(*found);
  } else {
    return found->get<Value>();
  }
}

Shift shift_from(const Json& table) {
  return {table.value("what", ""), field_of<double>(table, "relative").value_or(0)};
}

}  // namespace

StepReading reading_from(const Json& message) {
  StepReading reading{.optimizer = message.at("optimizer"),
                      .step = message.at("step"),
                      .skipped = message.at("skipped"),
                      .loss = field_of<double>(message, "loss"),
                      .tokens = message.at("tokens"),
                      .gradient = number_from_json(message.at("gradient")),
                      .last_update = field_of<double>(message, "last_update"),
                      .declared_rate = number_from_json(message.at("declared_rate")),
                      .weights = shift_from(message.at("weights")),
                      .state = shift_from(message.at("state")),
                      .stale = message.at("stale"),
                      .replicas_agree = message.at("replicas_agree"),
                      .loudest_tensor = message.at("loudest_tensor"),
                      .loudest_share = number_from_json(message.at("loudest_share")),
                      .loudest_rank = field_of<int64_t>(message, "loudest_rank")};
  for (const Json& each : message.at("rates")) reading.rates.push_back(number_from_json(each));
  for (const Json& each : message.at("settings"))
    reading.settings.push_back(
        {each.at(0), number_from_json(each.at(1)), number_from_json(each.at(2))});
  return reading;
}

Repetition repetition_from(const Json& message) {
  return {.obstacle = message.at("obstacle"),
          .factor = number_from_json(message.at("factor")),
          .residual = number_from_json(message.at("residual")),
          .roundoff = message.at("roundoff"),
          .tensor = message.at("tensor"),
          .origin = message.at("origin"),
          .module = field_of<std::string>(message, "module"),
          .site = message.at("site"),
          .example = field_of<int64_t>(message, "example"),
          .micro_batch = message.at("micro_batch"),
          .rank = field_of<int64_t>(message, "rank"),
          .pull = number_from_json(message.at("pull"))};
}

}  // namespace twinstep

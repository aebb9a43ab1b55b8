#include "harness/workflows/sweep/shrink.h"

#include "harness/spec/training_spec.h"

#include <set>

namespace twinstep {
namespace {

using Pointer = Json::json_pointer;

// These keys are never removed, since their defaults are large: a 7B model, 1,024 tokens, a hang of
// 10 minutes. Every other key's default is the simpler value.
constexpr std::array kSizes{"/steps",     "/batch/documents", "/data/max_length", "/model/*_size",
                            "/model/n_*", "/model/num_*",     "/model/head_dim"};
constexpr std::array kKept{"/model/model_type", "/model/*_pdrop", "/zero/timeout_seconds",
                           "/fault*"};
constexpr std::array kTablesKept{"/model", "/data", "/batch", "/zero"};
constexpr std::array kOtherCounts{
    "/zero/ranks",      "/zero/stage",         "/batch/micro_batch_tokens",
    "/data/limit",      "/data/min_length",    "/optimizer/warmup_steps",
    "/data/group_size", "/data/prompt_length", "/checkpoint/*",
    "/events/*"};

bool among(const auto& globs, const Pointer& key) {
  return std::ranges::any_of(globs,
                             [&](const char* glob) { return glob_matches(glob, key.to_string()); });
}

// Each value and table, a table after what it holds.
void list_keys(const Json& table, const Pointer& at, std::vector<Pointer>& keys) {
  for (const auto& [name, value] : table.items()) {
    const bool opens = value.is_object() || name == "events";
    if (opens) list_keys(value, at / name, keys);
    if (!among(kTablesKept, at / name)) keys.push_back(at / name);
  }
}

Json without(Json scenario, const Pointer& key) {
  Json& parent = scenario[key.parent_pointer()];
  parent.is_array() ? parent.erase(std::stoul(key.back())) : void(parent.erase(key.back()));
  return parent.empty() && !key.parent_pointer().empty() ? without(scenario, key.parent_pointer())
                                                         : scenario;
}

// The boldest first.
std::vector<Json> simpler_at(const Json& scenario, const Pointer& key) {
  std::vector<Json> candidates;
  if (!scenario.contains(key) || among(kKept, key)) return candidates;
  if (!among(kSizes, key)) candidates.push_back(without(scenario, key));
  if (scenario[key].is_number_integer() && (among(kSizes, key) || among(kOtherCounts, key))) {
    const int64_t value = scenario[key];
    const int64_t least = among(kSizes, key) ? 1 : 0;
    for (const int64_t lower : std::set<int64_t>{1, 2, value / 2, value - 2, value - 1}) {
      if (lower >= least && lower < value) candidates.emplace_back(scenario)[key] = lower;
    }
  }
  return candidates;
}

}  // namespace

Json shrink(Json scenario, const std::function<bool(const Json&)>& still_fails) {
  std::set<std::string> tried;
  const auto simplify = [&](const Pointer& key) {
    for (const Json& candidate : simpler_at(scenario, key)) {
      if (!tried.insert(to_text(candidate)).second || !still_fails(candidate)) continue;
      scenario = candidate;
      return true;
    }
    return false;
  };
  for (bool changed = true; std::exchange(changed, false);) {
    std::vector<Pointer> keys;
    list_keys(scenario, Pointer(), keys);
    // Events and ranks come last in a file, and cost the most time.
    for (const Pointer& key : std::views::reverse(keys)) {
      while (simplify(key)) changed = true;
    }
  }
  return scenario;
}

}  // namespace twinstep

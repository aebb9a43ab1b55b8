#include "harness/workflows/train/as_begun.h"

#include "harness/io/errors.h"
#include "harness/workflows/train/train_folder.h"

namespace twinstep {
namespace {

/// A setting under which data is read as an earlier release read it.
struct FormerWay {
  std::string assignment;
  std::string notice;
};
using FormerWays = std::vector<FormerWay>;

Job job_with(TrainRequest request, const FormerWays& ways) {
  for (const FormerWay& way : ways) request.overrides.push_back(way.assignment);
  Job job(request.scenario, request);
  for (const FormerWay& way : ways)
    job.scenario.notices.push_back(way.notice + ", as when this run was begun");
  return job;
}

// Each set of the ways that may apply, beginning with today's.
std::vector<FormerWays> candidates(const Scenario& scenario, const Json& identity) {
  std::vector<FormerWays> all(1);
  if (scenario.data.tokenizer && !identity.contains("/data/tokenized"_json_pointer))
    all[0].push_back({"data.tokenizer=bytes", "text is read as bytes"});
  const auto with_and_without = [&](const FormerWay& way) {
    for (FormerWays ways : std::vector(all)) {
      ways.push_back(way);
      all.push_back(std::move(ways));
    }
  };
  const int64_t length = scenario.training.model.former_length_limit.value_or(INT64_MAX);
  if (length < scenario.data.max_length && scenario.data.min_length <= length) {
    with_and_without({fmt::format("data.max_length={}", length),
                      fmt::format("documents are cut to {} tokens", length)});
  }
  if (scenario.data.path) {
    with_and_without({"data.rules=release-0.2",
                      "records are read by the rules of release 0.2, which pass over some fields"});
  }
  return all;
}

}  // namespace

Job job_as_begun(const TrainRequest& request) {
  const Json identity = TrainFolder::stored_identity(request.out);
  if (identity.empty()) return job_with(request, {});
  const std::string fingerprint = identity.value("/data/fingerprint"_json_pointer, "");
  const auto all = candidates(load_scenario(request.scenario, request.overrides), identity);
  for (const FormerWays& ways : all) {
    try {
      Job job = job_with(request, ways);
      if (job.dataset->fingerprint() == fingerprint) return job;
    } catch (const InputError&) {
      continue;  // another way may read the file
    }
  }
  return job_with(request, all[0]);  // the resume refuses it, and says what differs
}

}  // namespace twinstep

#include "harness/workflows/targets.h"

#include "harness/io/errors.h"
#include "optimized/packing/data_cursor.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

// Empty if the data may have a target. Seeded documents can be too many to count theirs.
std::string why_data_has_no_target(const Job& job) {
  const DataSpec& data = job.scenario.data;
  if (data.max_length == 1)
    return "data.max_length is 1, and a document's first token is never a target; raise it";
  if (!data.path) return data.masking == Masking::all ? "data.masking is \"all\"; change it" : "";
  const DataReport& report = job.dataset->report();
  if (report.targets != 0) return "";
  if (report.dropped_targets > 0) {
    return fmt::format("all {} are lost in cutting records to {} tokens; raise data.max_length",
                       report.dropped_targets, data.max_length);
  }
  if (!report.unusual_roles.empty()) {
    return fmt::format(
        "only the assistant's turns are trained on, and not those of the role \"{}\"; rename it",
        fmt::join(report.unusual_roles, "\", \""));
  }
  return fmt::format(
      "in {}, every token after a document's first is masked; check the labels, the masks and the "
      "roles of the turns",
      data.path->string());
}

}  // namespace

bool has_targets(const Job& job) {
  if (!why_data_has_no_target(job).empty()) return false;
  const TrainingSpec& training = job.scenario.training;
  optimized::DataCursor cursor(*job.dataset, training);
  int64_t taken = 0;  // a second epoch brings nothing new
  for (int64_t step = 1; step <= training.steps && taken < job.dataset->size(); ++step) {
    for (const Document& document : cursor.next()) {
      if (document.targets() > 0) return true;
      ++taken;
    }
  }
  return false;
}

void require_targets(const Job& job) {
  if (has_targets(job)) return;
  const std::string file =
      job.scenario.file.empty() ? job.scenario.name : job.scenario.file.string();
  if (const std::string cause = why_data_has_no_target(job); !cause.empty())
    throw InputError("{}: the data has no target at all: {}", file, cause);
  throw InputError(
      "{}: no target is among the documents that steps = {} would take, so no weight would move; "
      "raise steps or batch.documents, or check the labels and the masks of those documents",
      file, job.scenario.training.steps);
}

}  // namespace twinstep

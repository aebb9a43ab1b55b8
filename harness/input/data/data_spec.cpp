#include "harness/input/data/data_spec.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

std::string overlong_notice(const DataSpec& spec, const DataReport& report) {
  std::string notice =
      fmt::format("{} of {} records are overlong (above {} tokens) and were {}; {} tokens dropped",
                  report.overlong_records, report.records, spec.max_length,
                  spec.overlong == Overlong::split ? "split" : "truncated", report.dropped_tokens);
  if (report.dropped_targets > 0)
    notice += fmt::format(", {} targets lost", report.dropped_targets);
  return notice;
}

}  // namespace

DataSpec DataSpec::of_prepared_copy(const Path& copy) const {
  DataSpec spec = *this;
  spec.path = copy;
  spec.tokenizer.reset();
  spec.ignore_fields.clear();
  return spec;
}

std::vector<std::string> data_notices(const DataSpec& spec, const DataReport& report) {
  std::vector<std::string> notices;
  if (report.targets == 0) {
    notices.emplace_back(
        "the data has no target at all, so nothing can be learned from it; check its labels, its "
        "masks and the roles of its turns");
  }
  if (report.overlong_records > 0) notices.push_back(overlong_notice(spec, report));
  if (!report.unused_fields.empty()) {
    notices.push_back(fmt::format(
        "records are read in the first form that they have, which leaves the text in {} unused; "
        "data.ignore_fields sets fields aside",
        fmt::join(report.unused_fields, ", ")));
  }
  if (!report.unusual_roles.empty()) {
    notices.push_back(
        fmt::format("turns with the role \"{}\" are not trained on: only the assistant's are",
                    fmt::join(report.unusual_roles, "\", \"")));
  }
  if (report.sampled) {
    notices.push_back(
        fmt::format("the seeded data's count of tokens is estimated from its first {} documents",
                    *report.sampled));
  }
  return notices;
}

}  // namespace twinstep

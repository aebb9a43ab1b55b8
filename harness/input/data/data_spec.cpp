#include "harness/input/data/data_spec.h"

#include <fmt/format.h>

namespace twinstep {

std::optional<std::string> overlong_notice(const DataSpec& spec, const DataReport& report) {
  if (report.overlong_records == 0) return std::nullopt;
  std::string notice =
      fmt::format("{} of {} records are overlong (above {} tokens) and were {}; {} tokens dropped",
                  report.overlong_records, report.records, spec.max_length,
                  spec.overlong == Overlong::split ? "split" : "truncated", report.dropped_tokens);
  if (report.dropped_targets > 0)
    notice += fmt::format(", {} targets lost", report.dropped_targets);
  return notice;
}

}  // namespace twinstep

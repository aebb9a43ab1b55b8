#include "harness/workflows/count/pack.h"

#include "harness/input/data/lengths.h"
#include "optimized/packing/best_fit.h"

namespace twinstep {

PackResult count_packed_rows(const PackRequest& request) {
  const int64_t max_length = request.data.max_length;
  const auto [counts, report] = read_lengths(request.data);
  PackResult result{.data = report,
                    .max_length = max_length,
                    .fewest_rows = (report.tokens + max_length - 1) / max_length};
  for (const auto& pattern : optimized::best_fit_patterns(counts, max_length)) {
    result.rows += pattern.rows;
  }
  if (const auto notice = overlong_notice(request.data, report)) result.notices.push_back(*notice);
  return result;
}

}  // namespace twinstep

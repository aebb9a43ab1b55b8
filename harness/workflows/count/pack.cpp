#include "harness/workflows/count/pack.h"

#include "harness/input/data/lengths.h"
#include "harness/input/scenario/model_folder.h"
#include "optimized/packing/best_fit.h"

namespace twinstep {

PackResult count_packed_rows(const PackRequest& request) {
  const int64_t max_length = request.data.max_length;
  const auto [counts, report] = read_lengths(with_tokenizer_found(request.data));
  PackResult result{.data = report,
                    .max_length = max_length,
                    .fewest_rows = (report.tokens + max_length - 1) / max_length};
  for (const auto& pattern : optimized::best_fit_patterns(counts, max_length)) {
    result.rows += pattern.rows;
  }
  result.notices = data_notices(request.data, report);
  return result;
}

}  // namespace twinstep

#include "harness/workflows/count/pack.h"

#include "harness/input/data/lengths.h"
#include "harness/input/scenario/model_folder.h"
#include "harness/workflows/count/shared_prefixes.h"
#include "optimized/packing/best_fit.h"

namespace twinstep {

PackResult count_packed_rows(const PackRequest& request) {
  const int64_t max_length = request.data.max_length;
  std::optional<int64_t> shared_tokens;
  SharedPrefixes prefixes(request.documents, [&](int64_t length) {
    shared_tokens = shared_tokens.value_or(0) + length;
  });
  const auto [counts, report] = read_lengths(with_tokenizer_found(request.data),
                                             [&](const Document& each) { prefixes.add(each); });
  prefixes.end_step();
  PackResult result{.data = report,
                    .max_length = max_length,
                    .fewest_rows = (report.tokens + max_length - 1) / max_length,
                    .documents_per_step = request.documents,
                    .shared_tokens = shared_tokens};
  for (const auto& pattern : optimized::best_fit_patterns(counts, max_length)) {
    result.rows += pattern.rows;
  }
  result.notices = data_notices(request.data, report);
  return result;
}

}  // namespace twinstep

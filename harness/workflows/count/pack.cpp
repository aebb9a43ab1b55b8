#include "harness/cli/commands.h"
#include "harness/input/data/lengths.h"
#include "harness/result/result_json.h"
#include "harness/result/terminal.h"
#include "optimized/packing/best_fit.h"

#include <fmt/format.h>

namespace twinstep {

CommandResult pack_command(const DataSpec& data) {
  const auto [counts, report] = read_lengths(data);
  int64_t rows = 0;
  for (const auto& pattern : optimized::best_fit_patterns(counts, data.max_length))
    rows += pattern.rows;
  const auto fill_of = [&, tokens = report.tokens](int64_t row_count) {
    return static_cast<double>(tokens) / static_cast<double>(row_count) /
           static_cast<double>(data.max_length);
  };
  const int64_t fewest = (report.tokens + data.max_length - 1) / data.max_length;

  fmt::print("{}", format_table({{"documents", with_commas(report.documents)},
                                 {"tokens", with_commas(report.tokens)},
                                 {"rows", with_commas(rows),
                                  fmt::format("of {} tokens; no packing has fewer than {}",
                                              data.max_length, with_commas(fewest))},
                                 {"fill", fmt::format("{:.3f}%", 100 * fill_of(rows)),
                                  fmt::format("{:.1f}% with a padded row for each document",
                                              100 * fill_of(report.documents))}},
                                {1}));
  if (const auto notice = overlong_notice(data, report)) fmt::print("note: {}\n", *notice);

  Json json{{"format", "twinstep-pack/1"},
            {"max_length", data.max_length},
            {"rows", rows},
            {"fill", fill_of(rows)},
            {"rows_lower_bound", fewest}};
  json.update(Json(report));
  return {ExitCode::ok, json};
}

}  // namespace twinstep

#include "harness/result/pack_result.h"

#include "harness/result/result_json.h"
#include "harness/result/terminal.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

double fill_of(const PackResult& result, int64_t rows) {
  return static_cast<double>(result.data.tokens) / static_cast<double>(rows) /
         static_cast<double>(result.max_length);
}

}  // namespace

Json pack_json(const PackResult& result) {
  Json json{{"format", "twinstep-pack/1"},
            {"max_length", result.max_length},
            {"rows", result.rows},
            {"fill", fill_of(result, result.rows)},
            {"rows_lower_bound", result.fewest_rows}};
  if (result.shared_tokens) {
    json["shared"] = {{"documents_per_step", result.documents_per_step},
                      {"tokens", *result.shared_tokens}};
  }
  json.update(Json(result.data));
  return json;
}

std::string format_pack(const PackResult& result) {
  Table rows{{"documents", with_commas(result.data.documents)},
             {"tokens", with_commas(result.data.tokens)},
             {"rows", with_commas(result.rows),
              fmt::format("of {} tokens; no packing has fewer than {}", result.max_length,
                          with_commas(result.fewest_rows))},
             {"fill", fmt::format("{:.3f}%", 100 * fill_of(result, result.rows)),
              fmt::format("{:.1f}% with a padded row for each document",
                          100 * fill_of(result, result.data.documents))}};
  if (result.shared_tokens > 0) {
    const double share = static_cast<double>(result.shared_tokens.value_or(0)) /
                         static_cast<double>(result.data.tokens);
    rows.push_back({"shared", fmt::format("{:.1f}%", 100 * share),
                    fmt::format("of the tokens repeat another document's beginning, in steps of {}",
                                result.documents_per_step)});
  }
  return format_table(rows, {1}) + format_notices(result.notices);
}

}  // namespace twinstep

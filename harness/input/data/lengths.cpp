#include "harness/input/data/lengths.h"

#include "harness/input/data/dataset.h"
#include "harness/input/data/record_file.h"
#include "harness/input/data/text_record.h"
#include "harness/io/errors.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace twinstep {
namespace {

constexpr int64_t kMaxTokens = int64_t{1} << 60;

int64_t whole_number(const Record& row, const char* name) {
  std::string digits = lower_case(row.text(name));
  std::erase(digits, ' ');
  const std::string_view text = digits;
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  // pandas writes 3.0 and NumPy 3.00e+00, but 3.000 may be three thousand.
  const bool ambiguous =
      text.size() > 4 && text[text.size() - 4] == '.' && text.find('e') == std::string_view::npos;
  if (error != std::errc() || end != text.end() || ambiguous ||
      !(number >= 0 && number <= 0x1p53) || number != std::floor(number)) {
    throw InputError(
        "{}: the {} is \"{:.40}\"; it must be a whole number of at least 0, in digits "
        "alone",
        row.where, name, text);
  }
  return static_cast<int64_t>(number);
}

void add_records(Lengths& lengths, const DataSpec& spec, int64_t length, int64_t count,
                 const std::string& where) {
  DataReport& report = lengths.report;
  if (length == 0)
    throw InputError("{}: a document needs at least one token; remove the row", where);
  if (count > (kMaxTokens - report.tokens - report.dropped_tokens) / length) {
    throw InputError("{}: the tokens come to more than 2^60; check the row", where);
  }
  if (length > spec.max_length && spec.overlong == Overlong::error) {
    throw InputError(
        "{}: the length is {}, and max_length is {}; raise that, or set overlong to "
        "split or truncate",
        where, length, spec.max_length);
  }
  const int64_t kept =
      spec.overlong == Overlong::split ? length : std::min(length, spec.max_length);
  report.records += count;
  report.overlong_records += length > spec.max_length ? count : 0;
  report.tokens += kept * count;
  report.dropped_tokens += (length - kept) * count;
  const auto add_documents = [&](int64_t tokens, int64_t documents) {
    if (tokens == 0 || documents == 0) return;
    lengths.counts[tokens] += documents;
    report.documents += documents;
  };
  add_documents(spec.max_length, kept / spec.max_length * count);
  add_documents(kept % spec.max_length, count);
}

// The columns of a histogram, in lower case: all that the user has not set aside. Nothing if the
// file is no table with `length` and `count`, or if those only describe the documents beside them.
std::optional<std::set<std::string>> histogram_columns(const DataSpec& spec) {
  std::set<std::string> columns = known_fields(spec);
  const auto add = [&](const std::vector<std::string>& names) {
    for (const std::string& name : names) columns.insert(lower_case(name));
    for (const std::string& name : spec.ignore_fields) columns.erase(lower_case(name));
  };
  add({"length", "count"});
  RecordFile table(spec, columns);
  const std::optional<Record> row = table.in_table() ? table.read() : std::nullopt;
  if (!row || !row->has("length") || !row->has("count")) return std::nullopt;
  if (row->has("input_ids") || has_text(*row, spec)) return std::nullopt;
  add(row->other_names);
  return columns;
}

// Text under a name that we do not know may be the documents, or a remark.
void require_only_numbers(const Record& row) {
  for (const auto& [name, cell] : row.fields.items()) {
    if (row.text(name).find_first_not_of("0123456789+-.,eE% ") == std::string::npos) continue;
    throw InputError(
        "{}: the column {} holds text, beside length and count; if those are the documents, call "
        "it text, and if this is a histogram, set it aside with --ignore-fields",
        row.where, name);
  }
}

Lengths read_histogram(const DataSpec& spec, const std::set<std::string>& columns) {
  RecordFile table(spec, columns);
  Lengths lengths;
  while (const std::optional<Record> row = table.read()) {
    const int64_t tokens = whole_number(*row, "length");
    const int64_t records = whole_number(*row, "count");
    require_only_numbers(*row);
    if (records > 0) add_records(lengths, spec, tokens, records, row->where);
  }
  if (!lengths.counts.empty()) return lengths;
  throw InputError("{}: holds no document; give rows of length,count", table.shard().string());
}

}  // namespace

Lengths read_lengths(const DataSpec& spec, const std::function<void(const Document&)>& visit) {
  if (const auto columns = histogram_columns(spec)) return read_histogram(spec, *columns);
  Lengths lengths;
  lengths.report = scan_data_file(spec, INT32_MAX, [&](const Document& document) {
    ++lengths.counts[document.length()];
    if (visit) visit(document);
  });
  return lengths;
}

}  // namespace twinstep

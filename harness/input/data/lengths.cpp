#include "harness/input/data/lengths.h"

#include "harness/input/data/dataset.h"
#include "harness/input/data/record_file.h"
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

// Nothing if the file is not a table with those two columns.
std::optional<Lengths> read_length_counts(const DataSpec& spec) {
  std::set<std::string> known = known_fields(spec);
  known.insert({"length", "count"});
  RecordFile table(spec, known);
  std::optional<Record> row = table.in_table() ? table.read() : std::nullopt;
  if (!row || !row->has("length") || !row->has("count")) return std::nullopt;

  Lengths lengths;
  for (; row; row = table.read()) {
    const int64_t tokens = whole_number(*row, "length");
    const int64_t records = whole_number(*row, "count");
    if (records > 0) add_records(lengths, spec, tokens, records, row->where);
  }
  if (!lengths.counts.empty()) return lengths;
  throw InputError("{}: holds no document; give rows of length,count", table.shard().string());
}

}  // namespace

Lengths read_lengths(const DataSpec& spec) {
  if (std::optional<Lengths> counted = read_length_counts(spec)) return *counted;
  Lengths lengths;
  lengths.report = scan_data_file(
      spec, INT32_MAX, [&](const Document& document) { ++lengths.counts[document.length()]; });
  return lengths;
}

}  // namespace twinstep

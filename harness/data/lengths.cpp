#include "harness/data/lengths.h"

#include "harness/contract/errors.h"
#include "harness/data/dataset.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>

namespace twinstep {
namespace {

constexpr int64_t kMaxTokens = int64_t{1} << 60;

using Cells = std::vector<std::string>;

// In lower case, without quotes and spaces. A separator inside quotes does not separate.
Cells split_cells(const std::string& line, char separator) {
  Cells cells(1);
  bool quoted = false;
  for (const char c : line) {
    if (c == '"') {
      quoted = !quoted;
    } else if (c == separator && !quoted) {
      cells.emplace_back();
    } else if (c != ' ' && c != '\r') {
      cells.back() += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    }
  }
  return cells;
}

struct Columns {
  char separator;
  size_t length;
  size_t count;
  size_t total;
};

std::optional<Columns> columns_of_header(const std::string& line) {
  for (const char separator : {',', ';', '\t'}) {
    const Cells cells = split_cells(line, separator);
    const size_t length = std::ranges::find(cells, "length") - cells.begin();
    const size_t count = std::ranges::find(cells, "count") - cells.begin();
    if (std::max(length, count) < cells.size())
      return Columns{separator, length, count, cells.size()};
  }
  return std::nullopt;
}

int64_t whole_number(const Cells& cells, size_t column, const char* name,
                     const std::string& where) {
  const std::string_view text = column < cells.size() ? std::string_view(cells[column]) : "";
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
        where, name, text);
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

Lengths read_csv(const Path& path, const DataSpec& spec) {
  std::string text = read_text(path);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream file(text);
  Lengths lengths;
  std::optional<Columns> columns;
  std::string line;
  for (int64_t number = 1; std::getline(file, line); ++number) {
    if (line.find_first_not_of(" \t\r,;\"") == std::string::npos) continue;
    const std::string where = fmt::format("{}:{}", path.string(), number);
    if (!columns) {
      columns = columns_of_header(line);
      if (columns) continue;
      throw InputError(
          "{}: this is neither a JSON record nor the header length,count; begin the "
          "file with one of them",
          where);
    }
    const Cells cells = split_cells(line, columns->separator);
    if (cells.size() > columns->total && !cells[columns->total].empty()) {
      throw InputError(
          "{}: the row has more cells than the header; write numbers without "
          "thousands separators",
          where);
    }
    const int64_t length = whole_number(cells, columns->length, "length", where);
    const int64_t count = whole_number(cells, columns->count, "count", where);
    if (count > 0) add_records(lengths, spec, length, count, where);
  }
  if (lengths.counts.empty()) {
    throw InputError("{}: holds no document; give rows of length,count or JSON records",
                     path.string());
  }
  return lengths;
}

}  // namespace

Lengths read_lengths(const DataSpec& spec) {
  const Path path = spec.path.value_or("");
  char first = 0;
  open_text(path) >> first;
  if (first != '{' && first != '[') return read_csv(path, spec);

  Lengths lengths;
  lengths.report = scan_jsonl(spec, INT32_MAX, [&](const Document& document, const DocumentPlace&) {
    ++lengths.counts[document.length()];
  });
  return lengths;
}

}  // namespace twinstep

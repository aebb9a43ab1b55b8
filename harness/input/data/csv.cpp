#include "harness/input/data/csv.h"

#include "harness/io/errors.h"

#include <algorithm>

namespace twinstep {
namespace {

constexpr size_t kMaxColumns = 1 << 16;

bool is_blank(const std::string& cell) {
  return cell.find_first_not_of(" \t") == std::string::npos;
}

char separator_of(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of("\r\n"), text.size()));
  const std::string_view header = text.substr(0, text.find_first_of("\r\n"));
  return std::ranges::max({',', ';', '\t'}, {},
                          [&](char each) { return std::ranges::count(header, each); });
}

}  // namespace

CsvReader::CsvReader(TextFile& file) : file_(file) {
  const std::string_view start = file.upcoming();
  if (start.starts_with("sep=") && start.size() > 4) {  // as Excel may begin
    separator_ = start[4];
    std::string line;
    file.read_line(line);
  } else {
    separator_ = separator_of(start);
  }
  read_filled_row(header_);
  for (std::string& name : header_) {
    name.erase(name.find_last_not_of(' ') + 1).erase(0, name.find_first_not_of(' '));
  }
}

bool CsvReader::read_row(Cells& cells) {
  if (!read_filled_row(cells)) return false;
  while (cells.size() > header_.size() && is_blank(cells.back())) cells.pop_back();
  while (cells.size() < header_.size() && header_[cells.size()].empty()) cells.emplace_back();
  if (cells.size() == header_.size()) return true;
  throw InputError(
      "{}: the row has {} cells, and the header {}; put a cell that holds a separator or a "
      "line break in quotes, and write numbers without thousands separators",
      where(), cells.size(), header_.size());
}

bool CsvReader::read_filled_row(Cells& cells) {
  while (file_.peek() != TextFile::kEnd) {
    row_line_ = file_.line_number();
    row_offset_ = file_.offset();
    cells.clear();
    do {
      if (cells.size() == kMaxColumns)
        throw InputError("{}: more than {} columns", where(), kMaxColumns);
      cells.push_back(file_.peek() == '"' ? read_quoted_cell() : read_cell());
    } while (file_.get() == separator_);
    if (!std::ranges::all_of(cells, is_blank)) return true;
  }
  cells.clear();
  return false;
}

bool CsvReader::ends_cell(int byte) const {
  return byte == separator_ || byte == '\r' || byte == '\n' || byte == TextFile::kEnd;
}

std::string CsvReader::read_cell() {
  std::string cell;
  while (!ends_cell(file_.peek())) {
    cell += static_cast<char>(file_.get());
    file_.require_within_limit(file_.offset() - row_offset_, row_line_);
  }
  return cell;
}

std::string CsvReader::read_quoted_cell() {
  std::string cell;
  file_.get();
  for (int byte = file_.get(); byte != '"' || file_.peek() == '"'; byte = file_.get()) {
    if (byte == TextFile::kEnd) throw InputError("{}: a quote is never closed; close it", where());
    file_.require_within_limit(file_.offset() - row_offset_, row_line_);
    if (byte == '"') file_.get();
    // Windows writes every line break as CRLF, those inside a cell too.
    if (byte != '\r' || file_.peek() != '\n') cell += static_cast<char>(byte);
  }
  if (ends_cell(file_.peek())) return cell;
  throw InputError(
      "{}: text follows a closing quote; put the whole cell in quotes, and double those "
      "inside it",
      where());
}

}  // namespace twinstep

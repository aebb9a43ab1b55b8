#pragma once

#include "harness/input/data/text_file.h"

namespace twinstep {

using Cells = std::vector<std::string>;

/// A table as RFC 4180 has it, a row at a time. The separator is a comma, a semicolon or a tab:
/// whichever the header has most of. Throws InputError.
class CsvReader {
 public:
  /// Reads the header.
  explicit CsvReader(TextFile& file);

  /// Without the spaces around its names.
  const Cells& header() const { return header_; }
  /// The next row that is not empty, with as many cells as the header. False at the end.
  bool read_row(Cells& cells);
  /// "FILE:LINE" of the last row.
  std::string where() const { return file_.locate(row_line_); }

 private:
  bool read_filled_row(Cells& cells);
  std::string read_cell();
  std::string read_quoted_cell();
  bool ends_cell(int byte) const;

  TextFile& file_;
  char separator_ = ',';
  Cells header_;
  int64_t row_line_ = 1;
  int64_t row_offset_ = 0;
};

}  // namespace twinstep

#pragma once

#include "harness/input/data/csv.h"
#include "harness/io/json.h"

namespace twinstep {

/// The records of a data file, one at a time. Its first character tells the format, whatever its
/// name: JSONL, JSON objects over several lines, a JSON array, or else a table. Throws InputError.
class RecordFile {
 public:
  explicit RecordFile(const Path& path);

  /// False at the end.
  bool read(Json& record);
  /// "FILE:LINE" of the last record.
  std::string where() const { return table_ ? table_->where() : file_.locate(line_); }

  /// Whether each record is a line that can be read again from its `offset`.
  bool seekable() const { return format_ == Format::lines && !file_.compressed(); }
  int64_t offset() const { return offset_; }

 private:
  enum class Format : uint8_t { lines, objects, array, table };

  bool read_row(Json& record);
  bool step_to_element();
  void read_bracketed();

  TextFile file_;
  Format format_ = Format::lines;
  std::optional<CsvReader> table_;
  std::string text_;
  int64_t line_ = 1;
  int64_t offset_ = 0;
  bool in_array_ = false;
};

}  // namespace twinstep

#pragma once

#include "harness/input/data/record.h"
#include "harness/io/process/line_process.h"

namespace twinstep {

/// The most bytes that a record may have.
inline constexpr size_t kMaxRecordBytes = size_t{64} << 20;

/// The records of a user's data, shard after shard. Plain JSONL is read here. Python's libraries
/// turn every other format into that (harness/python/twinstep/data). Throws InputError.
class RecordFile {
 public:
  /// `known`: see Record.
  RecordFile(const DataSpec& spec, std::set<std::string> known);

  /// Nothing at the end.
  std::optional<Record> read();

  /// Whether the last record was a row of a CSV or TSV file.
  bool in_table() const { return format_ == "table"; }
  /// Whether all records are lines of one file, which can be read again from their `offset`.
  bool seekable() const { return shards_.size() == 1 && format_ == "lines"; }
  int64_t offset() const { return offset_; }
  const Path& shard() const { return shards_.at(shard_); }

 private:
  void open_shard();
  std::optional<std::string_view> read_line();
  std::optional<Record> read_unpacked();
  Record record_of(std::string_view text) const;

  std::vector<Path> shards_;
  std::set<std::string> known_;
  size_t shard_ = 0;
  std::string format_;  // "lines", or what Python found
  int64_t line_ = 0;    // or row, in an Arrow or Parquet file

  std::ifstream file_;
  std::unique_ptr<char[]> buffer_;  // NOLINT(modernize-avoid-c-arrays): left untouched until used
  std::streamsize buffer_size_ = 0;
  int64_t offset_ = 0;
  int64_t next_offset_ = 0;
  std::optional<LineProcess> python_;
};

}  // namespace twinstep

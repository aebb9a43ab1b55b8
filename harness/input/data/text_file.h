#pragma once

#include "harness/io/files.h"

#include <memory>

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace twinstep {

/// The most bytes that a line, a row or a record may have.
inline constexpr size_t kMaxRecordBytes = size_t{64} << 20;

/// UTF-8 text, gzipped or not, read once from start to end. Throws InputError.
class TextFile {
 public:
  static constexpr int kEnd = -1;

  /// Steps over a byte-order mark.
  explicit TextFile(Path path);

  int peek() {
    return next_ < buffer_.size() || refill() ? static_cast<uint8_t>(buffer_[next_]) : kEnd;
  }
  int get();
  /// Without its end. False at the end of the file.
  bool read_line(std::string& line);
  void skip_space();
  /// Some of the text that comes next: at least a thousand bytes, if there are as many.
  std::string_view upcoming();

  const Path& path() const { return path_; }
  bool compressed() const;
  int64_t offset() const { return buffer_offset_ + static_cast<int64_t>(next_); }
  int64_t line_number() const { return line_number_; }
  /// "FILE:LINE"
  std::string locate(int64_t line_number) const;
  /// Throws if what began at that line has grown past kMaxRecordBytes.
  void require_within_limit(size_t bytes, int64_t line_number) const;

 private:
  bool refill();

  Path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::string buffer_;
  size_t next_ = 0;
  int64_t buffer_offset_ = 0;
  int64_t line_number_ = 1;
};

}  // namespace twinstep

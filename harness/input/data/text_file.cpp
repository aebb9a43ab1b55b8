#include "harness/input/data/text_file.h"

#include "harness/io/errors.h"

#include <zlib.h>

namespace twinstep {
namespace {

constexpr size_t kBlock = 1 << 16;

gzFile_s* open_checked(const Path& path) {
  open_input(path);  // says why, if it cannot be
  gzFile_s* file = gzopen(path.c_str(), "rbe");
  if (file == nullptr) throw RunError("{}: cannot open it", path.string());
  return file;
}

}  // namespace

TextFile::TextFile(Path path) : path_(std::move(path)), file_(open_checked(path_), gzclose) {
  next_ = start_of_text(upcoming(), path_);
}

bool TextFile::compressed() const { return gzdirect(file_.get()) == 0; }

// Keeps what has not been read.
bool TextFile::refill() {
  buffer_offset_ += static_cast<int64_t>(next_);
  buffer_.erase(0, std::exchange(next_, 0));
  const size_t kept = buffer_.size();
  buffer_.resize(kept + kBlock);
  const int bytes = gzread(file_.get(), &buffer_[kept], kBlock);
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) throw RunError("{}: reading it failed", path_.string());
  if (bytes < 0 || status != Z_OK) {
    throw InputError("{}: the gzip file is damaged or cut off; copy it again", path_.string());
  }
  buffer_.resize(kept + bytes);
  return bytes > 0;
}

int TextFile::get() {
  const int byte = peek();
  if (byte != kEnd) ++next_;
  if (byte == '\n') ++line_number_;
  return byte;
}

bool TextFile::read_line(std::string& line) {
  line.clear();
  if (peek() == kEnd) return false;
  while (peek() != kEnd && peek() != '\n') {
    const size_t end = std::min(buffer_.find('\n', next_), buffer_.size());
    line.append(buffer_, next_, end - next_);
    next_ = end;
    require_within_limit(line.size(), line_number_);
  }
  get();
  return true;
}

void TextFile::skip_space() {
  while (peek() == ' ' || peek() == '\t' || peek() == '\r' || peek() == '\n') get();
}

std::string_view TextFile::upcoming() {
  if (buffer_.size() - next_ < kBlock / 2) refill();
  return std::string_view(buffer_).substr(next_);
}

std::string TextFile::locate(int64_t line_number) const {
  return fmt::format("{}:{}", path_.string(), line_number);
}

void TextFile::require_within_limit(size_t bytes, int64_t line_number) const {
  if (bytes <= kMaxRecordBytes) return;
  throw InputError(
      "{}: the record is longer than {} MiB; split it, or close its quotes or brackets",
      locate(line_number), kMaxRecordBytes >> 20);
}

}  // namespace twinstep

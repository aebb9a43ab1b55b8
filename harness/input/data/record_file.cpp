#include "harness/input/data/record_file.h"

#include "harness/input/data/shards.h"
#include "harness/io/errors.h"
#include "harness/io/process/python.h"

namespace twinstep {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

// As JSONL begins, and no other format does: with an object that ends on its line.
bool is_whole_object(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(kSpace) + 1);
  return line.ends_with('}') && line.find('\r') == std::string_view::npos;
}

}  // namespace

RecordFile::RecordFile(const DataSpec& spec, std::set<std::string> known)
    : shards_(shards_of(spec.path.value_or(""))), known_(std::move(known)) {
  if (shards_.empty()) throw InputError("{}: holds no record", spec.path.value_or("").string());
  open_shard();
}

void RecordFile::open_shard() {
  file_ = open_input(shard());
  buffer_size_ = static_cast<std::streamsize>(std::min(file_size(shard()), kMaxRecordBytes) + 1);
  buffer_ = std::make_unique_for_overwrite<char[]>(buffer_size_);  // NOLINT(*-avoid-c-arrays)
  std::string mark(kByteOrderMark.size(), '\0');
  file_.read(mark.data(), std::ssize(mark));
  const int64_t start = mark == kByteOrderMark ? std::ssize(mark) : 0;
  const auto rewind = [&] {
    file_.clear();
    file_.seekg(next_offset_ = start);
    line_ = 0;
  };

  rewind();
  const int first = (file_ >> std::ws).peek();
  rewind();
  const bool lines = first == EOF || (first == '{' && is_whole_object(read_line().value_or("")));
  rewind();
  format_ = "lines";
  if (lines) return;
  if (!python_) {
    python_.emplace("Python, which reads all data but plain JSONL (TWINSTEP_PYTHON chooses which),",
                    "exec " + python_command("twinstep.data"));
  }
  const std::string name = shard();  // sent as bytes, since it need not be UTF-8
  const Json request{{"file", std::vector<uint8_t>(name.begin(), name.end())},
                     {"fields", known_},
                     {"longest", kMaxRecordBytes}};
  format_ = require_no_error(python_->exchange(request), shard().string()).at("format");
}

std::optional<Record> RecordFile::read() {
  while (true) {
    if (format_ != "lines") {
      if (auto record = read_unpacked()) return record;
    } else if (const auto line = read_line()) {
      return record_of(*line);
    }
    if (shard_ + 1 == shards_.size()) return std::nullopt;
    ++shard_;
    open_shard();
  }
}

// The next that is not blank.
std::optional<std::string_view> RecordFile::read_line() {
  while (file_.peek() != EOF) {
    ++line_;
    if (!file_.getline(buffer_.get(), buffer_size_)) {
      throw InputError("{}:{}: the record is longer than {} MiB; split it", shard().string(), line_,
                       kMaxRecordBytes >> 20);
    }
    offset_ = std::exchange(next_offset_, next_offset_ + file_.gcount());
    const std::string_view line(buffer_.get(), file_.gcount() - (file_.eof() ? 0 : 1));
    if (line.find_first_not_of(kSpace) != std::string_view::npos) return line;
  }
  if (file_.bad()) throw RunError("{}: reading it failed", shard().string());
  return std::nullopt;
}

// Python sends "LINE RECORD" for each record, and then one object, which may hold an error.
std::optional<Record> RecordFile::read_unpacked() {
  const std::string text = python_ ? python_->receive_text() : "{}";
  if (!text.starts_with('{')) {
    size_t digits = 0;
    line_ = std::stoll(text, &digits);
    return record_of(std::string_view(text).substr(digits + 1));
  }
  const Json end = Json::parse(text);
  const std::string line = end.contains("line") ? ":" + to_text(end["line"]) : "";
  require_no_error(end, shard().string() + line);
  return std::nullopt;
}

Record RecordFile::record_of(std::string_view text) const {
  return {text, known_, fmt::format("{}:{}", shard().string(), line_)};
}

}  // namespace twinstep

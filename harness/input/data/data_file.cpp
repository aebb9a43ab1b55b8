#include "harness/input/data/dataset.h"
#include "harness/input/data/record.h"
#include "harness/input/data/record_file.h"
#include "harness/io/errors.h"
#include "harness/io/process/python.h"
#include "harness/io/sha256.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <deque>

namespace twinstep {
namespace {

Document piece_of(const Document& whole, int64_t first, int64_t max_length) {
  const int64_t end = std::min(first + max_length, whole.length());
  return {{whole.input_ids.begin() + first, whole.input_ids.begin() + end},
          {whole.labels.begin() + first, whole.labels.begin() + end}};
}

/// Reads a file's records, turns their text into tokens, and cuts them into documents.
class Scan {
 public:
  Scan(const DataSpec& spec, int64_t vocab_size)
      : spec_(spec), vocab_size_(vocab_size), file_(spec.path.value_or("")) {}

  const RecordFile& file() const { return file_; }

  /// `visit` gets each document, its record, and the offset of its first token in the record.
  DataReport run(const std::function<void(const Document&, const Json&, int64_t)>& visit) {
    for (Json record; report_.records != spec_.limit && file_.read(record);) {
      if (spec_.tokenizer) tokenize(record);
      const Document whole = document_of(record, spec_, vocab_size_, file_.where());
      const int64_t kept = count(whole);
      for (int64_t first = 0; first < kept; first += spec_.max_length) {
        const Document piece = piece_of(whole, first, spec_.max_length);
        report_.documents += 1;
        report_.dropped_targets -= piece.targets();
        visit(piece, record, first);
      }
    }
    if (report_.records > 0) return report_;
    throw InputError(
        "{}: holds no record; write one JSON object on each line, or a table with a header",
        spec_.path.value_or("").string());
  }

 private:
  void tokenize(Json& record) {
    const Json text = text_of(record, spec_);
    if (text.is_null()) return;
    const std::string folder = spec_.tokenizer.value_or("");
    if (!python_) python_.emplace().ask({{"tokenizer", folder}}, folder);
    record = python_->ask({{"encode", text}}, file_.where());
  }

  // Returns the tokens that are kept.
  int64_t count(const Document& whole) {
    if (whole.length() > spec_.max_length && spec_.overlong == Overlong::error) {
      throw InputError(
          "{}: the record has {} tokens, and max_length is {}; raise that, or set "
          "overlong to split or truncate",
          file_.where(), whole.length(), spec_.max_length);
    }
    const int64_t kept = spec_.overlong == Overlong::split
                             ? whole.length()
                             : std::min(whole.length(), spec_.max_length);
    report_.records += 1;
    report_.overlong_records += whole.length() > spec_.max_length ? 1 : 0;
    report_.tokens += kept;
    report_.dropped_tokens += whole.length() - kept;
    report_.dropped_targets += whole.targets();
    return kept;
  }

  const DataSpec& spec_;
  int64_t vocab_size_;
  RecordFile file_;
  std::optional<ModelHelper> python_;
  DataReport report_;
};

/// A temporary file without a name, so that it goes with this process however that ends.
class Spool {
 public:
  Spool() {
    std::string name = std::filesystem::temp_directory_path() / "twinstep-XXXXXX";
    descriptor_ = mkostemp(name.data(), O_CLOEXEC);
    require(descriptor_ >= 0);
    out_.open(name, std::ios::binary);
    unlink(name.c_str());
  }
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool() { close(descriptor_); }

  Path path() const { return fmt::format("/proc/{}/fd/{}", getpid(), descriptor_); }

  /// Returns the line's offset.
  int64_t append(const std::string& line) {
    require(!(out_ << line << '\n').fail());
    return std::exchange(size_, size_ + std::ssize(line) + 1);
  }
  void flush() { require(!out_.flush().fail()); }

 private:
  static void require(bool succeeded) {
    if (succeeded) return;
    throw RunError(
        "cannot write a temporary copy of the data ({}); set TMPDIR to a folder with room",
        std::strerror(errno));
  }

  int descriptor_;
  std::ofstream out_;
  int64_t size_ = 0;
};

/// Keeps 12 bytes a document, and reads each from a JSONL file: the user's, or else a copy.
class FileDataset final : public Dataset {
 public:
  FileDataset(DataSpec spec, int64_t vocab_size) : spec_(std::move(spec)), vocab_size_(vocab_size) {
    Scan scan(spec_, vocab_size);
    if (!scan.file().seekable() || spec_.tokenizer) spool_.emplace();
    Sha256 hash;
    const auto add = [&](const std::vector<int64_t>& ids) {
      hash.add({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int64_t)});
    };
    report_ = scan.run([&](const Document& document, const Json& record, int64_t first) {
      offsets_.push_back(first > 0 ? offsets_.back()
                         : spool_  ? spool_->append(to_text(record))
                                   : scan.file().offset());
      first_tokens_.push_back(static_cast<int32_t>(first));
      add({document.length()});
      add(document.input_ids);
      add(document.labels);
    });
    fingerprint_ = hash.finish();
    if (spool_) spool_->flush();
    file_ = open_input(spool_ ? spool_->path() : spec_.path.value_or(""));
  }

  int64_t size() const override { return std::ssize(offsets_); }
  const DataReport& report() const override { return report_; }
  std::string fingerprint() const override { return fingerprint_; }
  std::optional<Path> prepared_copy() const override {
    return spool_ ? std::optional(spool_->path()) : std::nullopt;
  }

  Document document(int64_t index) const override {
    const std::string where = spec_.path.value_or("").string() + " changed during the run";
    if (offsets_.at(index) != cached_offset_) {  // the pieces of a long record parse it once
      std::string line;
      file_.clear();
      std::getline(file_.seekg(offsets_[index]), line);
      cached_ = document_of(parse_json(line, where), spec_, vocab_size_, where);
      cached_offset_ = offsets_[index];
    }
    if (first_tokens_[index] >= cached_.length()) throw RunError("{}", where);
    return piece_of(cached_, first_tokens_[index], spec_.max_length);
  }

 private:
  DataSpec spec_;
  int64_t vocab_size_;
  DataReport report_;
  std::string fingerprint_;
  std::deque<int64_t> offsets_;  // of each document's record
  std::deque<int32_t> first_tokens_;
  std::optional<Spool> spool_;
  mutable std::ifstream file_;
  mutable Document cached_;
  mutable int64_t cached_offset_ = -1;
};

}  // namespace

DataReport scan_data_file(const DataSpec& spec, int64_t vocab_size,
                          const std::function<void(const Document&)>& visit) {
  return Scan(spec, vocab_size).run([&](const Document& document, const Json&, int64_t) {
    visit(document);
  });
}

std::unique_ptr<Dataset> open_data_file(const DataSpec& spec, int64_t vocab_size) {
  return std::make_unique<FileDataset>(spec, vocab_size);
}

}  // namespace twinstep

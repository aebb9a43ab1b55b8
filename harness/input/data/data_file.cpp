#include "harness/input/data/chat.h"
#include "harness/input/data/dataset.h"
#include "harness/input/data/record_file.h"
#include "harness/input/data/rollout_record.h"
#include "harness/input/data/spool.h"
#include "harness/input/data/text_record.h"
#include "harness/input/data/token_record.h"
#include "harness/io/errors.h"
#include "harness/io/process/python.h"
#include "harness/io/sha256.h"
#include "harness/spec/step_record_json.h"

#include <deque>

namespace twinstep {
namespace {

/// Turns records into documents of at most `max_length` tokens, and counts what that cuts.
class Encoder {
 public:
  Encoder(DataSpec spec, int64_t vocab_size) : spec_(std::move(spec)), vocab_size_(vocab_size) {}

  const DataReport& report() const { return report_; }

  /// A tokenizer replaces the record's text by its tokens.
  std::vector<Document> documents_of(Record& record) {
    std::vector<Document> documents;
    bool overlong = false;
    std::vector<Document> uncut = uncut_documents_of(record);
    if (spec_.rollouts) add_rollout(record, spec_, uncut);
    for (const Document& whole : uncut) {
      overlong = overlong || whole.length() > spec_.max_length;
      cut(whole, record.where, documents);
    }
    report_.records += 1;
    report_.documents += std::ssize(documents);
    report_.overlong_records += overlong ? 1 : 0;
    return documents;
  }

 private:
  std::vector<Document> uncut_documents_of(Record& record) {
    record.require_supported();
    if (record.has("input_ids") && record["input_ids"] != "")
      return documents_of_tokens(record, vocab_size_);
    const Json text = text_of(record, spec_, report_.unused_fields);
    if (!spec_.tokenizer) return {bytes_document(text, vocab_size_, record.where)};
    if (text.contains("messages")) note_unusual_roles(text, report_.unusual_roles);
    if (!python_) {
      Json request{{"tokenizer", *spec_.tokenizer}};
      if (spec_.chat_template) request["chat_template"] = read_text(*spec_.chat_template);
      python_.emplace().ask(request, *spec_.tokenizer);
    }
    Json encoded = python_->ask({{"encode", text}}, record.where);
    for (const char* name : kRolloutFields) {
      if (record.has(name)) encoded[name] = record[name];
    }
    record.fields = std::move(encoded);
    return documents_of_tokens(record, vocab_size_);
  }

  void cut(const Document& whole, const std::string& where, std::vector<Document>& pieces) {
    if (whole.length() > spec_.max_length && spec_.overlong == Overlong::error) {
      throw InputError(
          "{}: the record has {} tokens, and max_length is {}; raise that, or set "
          "overlong to split or truncate",
          where, whole.length(), spec_.max_length);
    }
    const int64_t kept = spec_.overlong == Overlong::split
                             ? whole.length()
                             : std::min(whole.length(), spec_.max_length);
    int64_t targets = 0;
    for (int64_t first = 0; first < kept; first += spec_.max_length) {
      targets += pieces.emplace_back(whole.slice(first, spec_.max_length)).targets();
    }
    report_.tokens += kept;
    report_.targets = report_.targets.value_or(0) + targets;
    report_.dropped_tokens += whole.length() - kept;
    report_.dropped_targets += whole.targets() - targets;
  }

  DataSpec spec_;
  int64_t vocab_size_;
  std::optional<ModelHelper> python_;
  DataReport report_;
};

DataReport scan(RecordFile& file, const DataSpec& spec, int64_t vocab_size,
                const std::function<void(const Record&, const std::vector<Document>&)>& visit) {
  Encoder encoder(spec, vocab_size);
  while (encoder.report().records != spec.limit) {
    std::optional<Record> record = file.read();
    if (!record) break;
    const std::vector<Document> documents = encoder.documents_of(*record);
    visit(*record, documents);
  }
  if (encoder.report().records > 0) return encoder.report();
  throw InputError(
      "{}: holds no record; write one JSON object on each line, or a table with a header",
      spec.path.value_or("").string());
}

/// Reads each document from a JSONL file when it is asked for: the user's, or else a copy.
class FileDataset final : public Dataset {
 public:
  FileDataset(const DataSpec& spec, int64_t vocab_size)
      : name_(spec.path.value_or("")), spec_(spec), vocab_size_(vocab_size) {
    RecordFile file(spec, known_fields(spec));
    if (!file.seekable() || spec.tokenizer) copy_.emplace();
    Sha256 hash;
    const auto add = [&]<typename T>(const std::vector<T>& values) {
      hash.add({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
    };
    report_ = scan(file, spec, vocab_size, [&](const Record& record, const auto& documents) {
      Place place{.offset = copy_ ? copy_->append(to_text(record.fields)) : file.offset()};
      for (const Document& document : documents) {
        places_.push_back(documents.size() > kMostPiecesParsed ? set_apart(document) : place);
        ++place.piece;
        add(std::vector{document.length()});
        add(document.input_ids);
        add(document.labels);
        if (spec.rollouts) add(std::vector{document.advantage});
        add(document.old_log_probs);
      }
    });
    fingerprint_ = hash.finish();
    if (copy_) {
      copy_->flush();
      spec_ = spec.of_prepared_copy(copy_->path());
    }
    if (pieces_) {
      pieces_->flush();
      pieces_file_ = open_input(pieces_->path());
    }
    known_ = known_fields(spec_);
    file_ = open_input(copy_ ? copy_->path() : file.shard());
  }

  int64_t size() const override { return report_.documents; }
  const DataReport& report() const override { return report_; }
  std::string fingerprint() const override { return fingerprint_; }
  std::optional<Path> prepared_copy() const override {
    return copy_ ? std::optional(copy_->path()) : std::nullopt;
  }

  Document document(int64_t index) const override {
    const std::string where = name_ + " changed during the run";
    const Place place = places_.at(index);
    if (place.piece == kApart) {
      Json piece;
      pieces_file_.seekg(place.offset) >> piece;
      return piece.get<Document>();
    }
    if (place.offset != cached_offset_) {  // the pieces of a long record parse it once
      std::string line;
      file_.clear();
      std::getline(file_.seekg(place.offset), line);
      Record record(line, known_, where);
      cached_ = Encoder(spec_, vocab_size_).documents_of(record);
      cached_offset_ = place.offset;
    }
    if (place.piece >= std::ssize(cached_)) throw RunError("{}", where);
    return cached_[place.piece];
  }

 private:
  struct [[gnu::packed]] Place {  // 12 bytes a document
    int64_t offset = 0;           // of its record
    int32_t piece = 0;            // among the record's documents
  };

  // A shuffled run would parse a long record anew for each of its pieces, so those are set apart.
  static constexpr size_t kMostPiecesParsed = 8;
  static constexpr int32_t kApart = -1;

  Place set_apart(const Document& piece) {
    Spool& pieces = pieces_ ? *pieces_ : pieces_.emplace();
    return {pieces.append(to_text(Json(piece))), kApart};
  }

  std::string name_;
  DataSpec spec_;  // of `file_`
  std::set<std::string> known_;
  int64_t vocab_size_;
  DataReport report_;
  std::string fingerprint_;
  std::deque<Place> places_;
  std::optional<Spool> copy_;
  std::optional<Spool> pieces_;
  mutable std::ifstream file_;
  mutable std::ifstream pieces_file_;
  mutable std::vector<Document> cached_;
  mutable int64_t cached_offset_ = -1;
};

}  // namespace

DataReport scan_data_file(const DataSpec& spec, int64_t vocab_size,
                          const std::function<void(const Document&)>& visit) {
  RecordFile file(spec, known_fields(spec));
  return scan(file, spec, vocab_size, [&](const Record&, const std::vector<Document>& documents) {
    for (const Document& document : documents) visit(document);
  });
}

std::unique_ptr<Dataset> open_data_file(const DataSpec& spec, int64_t vocab_size) {
  return std::make_unique<FileDataset>(spec, vocab_size);
}

}  // namespace twinstep

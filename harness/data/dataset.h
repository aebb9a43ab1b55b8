#pragma once

#include "harness/contract/document.h"
#include "harness/data/data_spec.h"

#include <functional>
#include <memory>

namespace twinstep {

/// A corpus that knows how it came about.
class Dataset : public Corpus {
 public:
  virtual const DataReport& report() const = 0;
  /// Equal for two data sets only if their documents are.
  virtual std::string fingerprint() const = 0;
};

/// The JSONL file of `spec`, checked whole. Only an index stays in memory. Throws InputError.
std::unique_ptr<Dataset> open_jsonl(const DataSpec& spec, int64_t vocab_size);

/// Learnable documents with long-tailed lengths.
std::unique_ptr<Dataset> seeded_dataset(const DataSpec& spec, int64_t vocab_size, int64_t seed);

inline std::unique_ptr<Dataset> open_dataset(const DataSpec& spec, int64_t vocab_size,
                                             int64_t seed) {
  return spec.path ? open_jsonl(spec, vocab_size) : seeded_dataset(spec, vocab_size, seed);
}

/// Where a document lies in its file.
struct DocumentPlace {
  int64_t line_offset;
  int64_t line_number;
  int64_t first_token;
};

/// Reads the JSONL file of `spec` once, and shows each document to `visit`.
DataReport scan_jsonl(const DataSpec& spec, int64_t vocab_size,
                      const std::function<void(const Document&, const DocumentPlace&)>& visit);

}  // namespace twinstep

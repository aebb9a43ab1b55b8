#pragma once

#include "harness/input/data/data_spec.h"
#include "harness/spec/document.h"

#include <functional>
#include <memory>

namespace twinstep {

/// A corpus that knows how it came about.
class Dataset : public Corpus {
 public:
  virtual const DataReport& report() const = 0;
  /// Equal for two data sets only if their documents are.
  virtual std::string fingerprint() const = 0;
  /// Where it had to unpack or tokenize its file: the result, as JSONL, which other processes of
  /// this machine can read for as long as it lives.
  virtual std::optional<Path> prepared_copy() const { return std::nullopt; }
};

/// The file of `spec`, checked whole. Only an index stays in memory. Throws InputError.
std::unique_ptr<Dataset> open_data_file(const DataSpec& spec, int64_t vocab_size);

/// Learnable documents with long-tailed lengths.
std::unique_ptr<Dataset> seeded_dataset(const DataSpec& spec, int64_t vocab_size, int64_t seed);

inline std::unique_ptr<Dataset> open_dataset(const DataSpec& spec, int64_t vocab_size,
                                             int64_t seed) {
  return spec.path ? open_data_file(spec, vocab_size) : seeded_dataset(spec, vocab_size, seed);
}

/// Reads the file of `spec` once, and shows each document to `visit`.
DataReport scan_data_file(const DataSpec& spec, int64_t vocab_size,
                          const std::function<void(const Document&)>& visit);

}  // namespace twinstep

#pragma once

#include "harness/spec/comparison.h"
#include "harness/spec/document.h"

#include <unordered_map>
#include <unordered_set>

namespace twinstep {

/// Judges a trace's documents against the data set that they should come from, in whatever order.
/// It keeps a hash of each.
class DatasetCheck {
 public:
  void add(const Document& document);

  /// Each document must be in the data set. In a trace that begins at step 1, none may come again
  /// before the first epoch can have ended.
  Comparisons compare(const std::vector<Document>& documents, bool from_first_step);

 private:
  std::unordered_map<size_t, int64_t> unused_;  // copies, by the hash of tokens and labels
  std::unordered_set<size_t> token_hashes_;
  int64_t size_ = 0;
  int64_t taken_ = 0;
};

}  // namespace twinstep

#include "optimized/packing/micro_batch.h"

#include <algorithm>

namespace twinstep::optimized {
namespace {

void append(MicroBatch& batch, const Document& document, Weighting weighting, int64_t rows) {
  const int64_t first_row = batch.bounds.back();
  // Padding comes after the document, where causal attention keeps it from every real token.
  for (int64_t i = 0; i < rows; ++i) {
    batch.tokens.push_back(i < document.length() ? document.input_ids[i] : 0);
    batch.positions.push_back(i);
  }
  batch.bounds.push_back(first_row + rows);
  batch.lengths.push_back(document.length());

  const int64_t targets = document.targets();
  if (targets == 0) return;
  const bool by_token = weighting == Weighting::token;
  batch.denominator += by_token ? targets : 1;
  for (int64_t i = 1; i < document.length(); ++i) {
    if (document.labels[i] == kIgnoredLabel) continue;
    batch.target_rows.push_back(first_row + i - 1);
    batch.target_ids.push_back(document.labels[i]);
    batch.target_weights.push_back(by_token ? 1 : 1 / static_cast<float>(targets));
  }
}

}  // namespace

MicroBatch make_micro_batch(std::span<const Document> documents, const Pack& pack,
                            Weighting weighting, bool padded) {
  int64_t longest = 0;
  for (const size_t i : pack) longest = std::max(longest, documents[i].length());
  MicroBatch batch;
  for (const size_t i : pack) {
    append(batch, documents[i], weighting, padded ? longest : documents[i].length());
  }
  return batch;
}

std::vector<Document> unpack(const MicroBatch& batch) {
  std::vector<int64_t> labels(batch.tokens.size() + 1, kIgnoredLabel);
  for (size_t i = 0; i < batch.target_rows.size(); ++i) {
    labels[batch.target_rows[i] + 1] = batch.target_ids[i];
  }
  std::vector<Document> documents;
  for (size_t i = 0; i < batch.lengths.size(); ++i) {
    const int64_t begin = batch.bounds[i];
    const int64_t end = begin + batch.lengths[i];
    documents.push_back({{batch.tokens.begin() + begin, batch.tokens.begin() + end},
                         {labels.begin() + begin, labels.begin() + end}});
  }
  return documents;
}

}  // namespace twinstep::optimized

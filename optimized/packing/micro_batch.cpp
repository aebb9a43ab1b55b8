#include "optimized/packing/micro_batch.h"

#include "optimized/backend/kernels.h"
#include "optimized/packing/prefixes.h"

#include <algorithm>

namespace twinstep::optimized {
namespace {

// Padding comes after the document, where causal attention keeps it from every real token.
void add_rows(MicroBatch& batch, const Document& document, int64_t shared, int64_t padded_length) {
  for (int64_t i = shared; i < padded_length; ++i) {
    batch.tokens.push_back(i < document.length() ? document.input_ids[i] : 0);
    batch.positions.push_back(i);
  }
  batch.bounds.push_back(std::ssize(batch.tokens));
  batch.shared.push_back(shared);
  batch.lengths.push_back(document.length());
}

void add_targets(MicroBatch& batch, const Document& document, const std::vector<int64_t>& rows,
                 const ObjectiveSpec& objective) {
  const int64_t targets = document.targets();
  const bool by_token = objective.weighting == Weighting::token;
  batch.denominator += by_token ? targets : std::min<int64_t>(targets, 1);
  auto old = document.old_log_probs.begin();
  for (int64_t i = 1; i < document.length(); ++i) {
    if (document.labels[i] == kIgnoredLabel) continue;
    batch.target_rows.push_back(rows[i - 1]);
    batch.target_ids.push_back(document.labels[i]);
    batch.target_weights.push_back(by_token ? 1 : 1 / static_cast<float>(targets));
    if (objective.takes_rollouts())
      batch.rollouts.push_back({document.advantage, document.old_log_probs.empty() ? NAN : *old++});
  }
  batch.target_bounds.push_back(std::ssize(batch.target_rows));
}

}  // namespace

MicroBatch make_micro_batch(std::span<const Document> documents, const Pack& pack,
                            const ObjectiveSpec& objective, const BatchSpec& batch) {
  int64_t longest = 0;
  for (const size_t i : pack) longest = std::max(longest, documents[i].length());
  MicroBatch made;
  for (size_t i = 0; i < pack.size(); ++i) {
    const Document& document = documents[pack[i]];
    const bool follows = i > 0 && batch.packs_trees();
    add_rows(made, document, follows ? common_length(documents[pack[i - 1]], document) : 0,
             batch.packing ? document.length() : longest);
  }
  for_each_path(made, [&](size_t i, const std::vector<int64_t>& rows) {
    add_targets(made, documents[pack[i]], rows, objective);
  });
  return made;
}

void for_each_path(const MicroBatch& batch,
                   const std::function<void(size_t, const std::vector<int64_t>&)>& visit) {
  std::vector<int64_t> rows;
  for (size_t i = 0; i + 1 < batch.bounds.size(); ++i) {
    rows.resize(batch.shared[i]);
    for (int64_t row = batch.bounds[i]; row < batch.bounds[i + 1]; ++row) rows.push_back(row);
    visit(i, rows);
  }
}

std::vector<Document> unpack(const MicroBatch& batch, const ObjectiveSpec& objective) {
  std::vector<Document> documents;
  for_each_path(batch, [&](size_t i, const std::vector<int64_t>& rows) {
    Document& document = documents.emplace_back();
    for (const int64_t row : std::span(rows).first(batch.lengths[i]))
      document.input_ids.push_back(batch.tokens[row]);
    document.labels.assign(batch.lengths[i], kIgnoredLabel);
    for (int64_t target = batch.target_bounds[i]; target < batch.target_bounds[i + 1]; ++target) {
      const int64_t next =
          std::ranges::lower_bound(rows, batch.target_rows[target]) - rows.begin() + 1;
      if (next < document.length()) document.labels[next] = batch.target_ids[target];
      if (batch.rollouts.empty()) continue;
      const auto [advantage, old_log_prob] = batch.rollouts[target];
      document.advantage = advantage;
      if (std::isnan(old_log_prob)) continue;
      document.old_log_probs.push_back(old_log_prob);
      if (batch.losses) {
        document.clipped.push_back(batch.losses->at(target) ==
                                   clipped_loss(advantage, ratio_bounds(objective)));
      }
    }
  });
  return documents;
}

}  // namespace twinstep::optimized

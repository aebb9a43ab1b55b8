#include "optimized/accumulation/micro_batch_stream.h"

#include "optimized/flops/flop_counter.h"
#include "optimized/packing/prefixes.h"

#include <algorithm>

namespace twinstep::optimized {

std::vector<Pack> packs_of_rank(std::span<const Document> documents, const TrainingSpec& spec,
                                int rank) {
  const FlopCounter counter(spec.model);
  const auto cost_of = [&](int64_t length, int64_t targets) {
    return counter.of_document(length, targets).needed.approximate();
  };
  std::vector<Leaf> leaves(documents.size());
  for (size_t i = 0; i < leaves.size(); ++i) leaves[i].document = i;
  if (spec.batch.packs_trees()) leaves = in_tree_order(documents);

  std::vector<PackItem> items;
  for (const auto [index, shared] : leaves) {
    const Document& document = documents[index];
    items.push_back({document.length(), cost_of(document.length(), document.targets()), shared,
                     cost_of(shared, 0)});
  }
  const auto by_rank = pack_step(items, spec.batch, spec.zero.ranks);
  std::vector<Pack> own = by_rank.at(rank);
  for (Pack& pack : own) {
    for (size_t& i : pack) i = leaves[i].document;
  }

  size_t rounds = std::max<size_t>(own.size(), 1);
  if (spec.zero.stage >= 2) {
    // Every micro-batch has collectives, so a rank that runs out joins them with empty ones.
    for (const auto& packs : by_rank) rounds = std::max(rounds, packs.size());
  }
  own.resize(rounds);
  return own;
}

Collator standard_collator(const TrainingSpec& spec) {
  return [objective = spec.objective, batch = spec.batch](std::span<const Document> documents,
                                                          const Pack& pack) {
    return make_micro_batch(documents, pack, objective, batch);
  };
}

MicroBatchStream::MicroBatchStream(const std::vector<Document>& documents, const TrainingSpec& spec,
                                   int rank)
    : MicroBatchStream(documents, packs_of_rank(documents, spec, rank), standard_collator(spec),
                       spec.objective.weighting) {}

MicroBatchStream::MicroBatchStream(std::vector<Document> documents, std::vector<Pack> packs,
                                   Collator collator, Weighting weighting)
    : documents_(std::move(documents)), packs_(std::move(packs)), collator_(std::move(collator)) {
  for (const Document& document : documents_) {
    const int64_t targets = document.targets();
    expected_denominator_ += weighting == Weighting::token ? targets : std::min(targets, 1L);
  }
}

std::optional<MicroBatch> MicroBatchStream::next() {
  if (next_ == packs_.size()) return std::nullopt;
  MicroBatch batch = collator_(documents_, packs_[next_++]);
  batch.last = next_ == packs_.size();
  return batch;
}

}  // namespace twinstep::optimized

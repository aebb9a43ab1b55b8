#include "optimized/accumulation/micro_batch_stream.h"

#include "optimized/flops/flop_counter.h"

#include <algorithm>

namespace twinstep::optimized {

MicroBatchStream::MicroBatchStream(std::vector<Document> documents, const TrainingSpec& spec,
                                   int rank)
    : documents_(std::move(documents)),
      weighting_(spec.loss.weighting),
      padded_(!spec.batch.packing) {
  const FlopCounter counter(spec.model);
  std::vector<PackItem> items;
  for (const Document& document : documents_) {
    const int64_t targets = document.targets();
    const FlopCount cost = counter.of_document(document.length(), targets).needed;
    items.push_back({document.length(), cost.approximate()});
    expected_denominator_ += weighting_ == Weighting::token ? targets : std::min(targets, 1L);
  }
  const auto by_rank = pack_step(items, spec.batch, spec.zero.ranks);
  packs_ = by_rank.at(rank);

  size_t rounds = std::max<size_t>(packs_.size(), 1);
  if (spec.zero.stage >= 2) {
    // Every micro-batch has collectives, so a rank that runs out joins them with empty ones.
    for (const auto& packs : by_rank) rounds = std::max(rounds, packs.size());
  }
  packs_.resize(rounds);
}

std::optional<MicroBatch> MicroBatchStream::next() {
  if (next_ == packs_.size()) return std::nullopt;
  MicroBatch batch = make_micro_batch(documents_, packs_[next_++], weighting_, padded_);
  batch.last = next_ == packs_.size();
  return batch;
}

}  // namespace twinstep::optimized

#pragma once

#include "optimized/packing/micro_batch.h"

#include <functional>
#include <optional>

namespace twinstep::optimized {

/// One rank's share of a step's documents, as micro-batches. There is always a last one, if need be
/// empty, since it starts the reduction.
std::vector<Pack> packs_of_rank(std::span<const Document> documents, const TrainingSpec& spec,
                                int rank);

/// Lays a pack's documents out as rows and targets.
using Collator = std::function<MicroBatch(std::span<const Document>, const Pack&)>;
Collator standard_collator(const TrainingSpec& spec);

/// One rank's micro-batches of one step: as many as the packer yields, made on demand, the last
/// one marked.
class MicroBatchStream {
 public:
  MicroBatchStream(const std::vector<Document>& documents, const TrainingSpec& spec, int rank);
  MicroBatchStream(std::vector<Document> documents, std::vector<Pack> packs, Collator collator,
                   Weighting weighting);

  std::optional<MicroBatch> next();

  /// Of all ranks.
  const std::vector<Document>& documents() const { return documents_; }
  const std::vector<Pack>& packs() const { return packs_; }
  /// What the step's summed loss will be divided by, over all ranks.
  int64_t expected_denominator() const { return expected_denominator_; }

 private:
  std::vector<Document> documents_;
  std::vector<Pack> packs_;
  Collator collator_;
  size_t next_ = 0;
  int64_t expected_denominator_ = 0;
};

}  // namespace twinstep::optimized

#pragma once

#include "optimized/packing/micro_batch.h"

#include <optional>

namespace twinstep::optimized {

/// One rank's micro-batches of one step: as many as the packer yields, made on demand, the last
/// one marked. There is always a last one, if need be empty, since it starts the reduction.
class MicroBatchStream {
 public:
  MicroBatchStream(std::vector<Document> documents, const TrainingSpec& spec, int rank);

  std::optional<MicroBatch> next();

  /// What the step's summed loss will be divided by, over all ranks.
  int64_t expected_denominator() const { return expected_denominator_; }

 private:
  std::vector<Document> documents_;
  Weighting weighting_;
  bool padded_;
  std::vector<Pack> packs_;
  size_t next_ = 0;
  int64_t expected_denominator_ = 0;
};

}  // namespace twinstep::optimized

#pragma once

#include "harness/spec/document.h"
#include "harness/spec/training_spec.h"

namespace twinstep::optimized {

/// Walks a corpus a step at a time, epoch after epoch.
class DataCursor {
 public:
  /// The place in the data is one number: the documents taken since step 1.
  DataCursor(const Corpus& corpus, const TrainingSpec& spec, int64_t taken = 0);

  /// The documents of the next step, of all ranks. A step never spans two epochs.
  std::vector<Document> next();

 private:
  const Corpus& corpus_;
  int64_t per_step_;
  bool shuffle_;
  int64_t seed_;
  int64_t taken_;
  EpochOrder order_;  // of the current epoch
};

}  // namespace twinstep::optimized

#include "optimized/packing/data_cursor.h"

namespace twinstep::optimized {

DataCursor::DataCursor(const Corpus& corpus, const TrainingSpec& spec, int64_t taken)
    : corpus_(corpus),
      per_step_(spec.batch.documents),
      shuffle_(spec.shuffle),
      seed_(spec.seed),
      taken_(taken),
      order_(corpus.size(), shuffle_, seed_, taken / corpus.size()) {}

std::vector<Document> DataCursor::next() {
  const int64_t size = corpus_.size();
  std::vector<Document> documents;
  do {
    documents.push_back(corpus_.document(order_[taken_++ % size]));
  } while (std::ssize(documents) < per_step_ && taken_ % size != 0);
  if (taken_ % size == 0) order_ = EpochOrder(size, shuffle_, seed_, taken_ / size);
  return documents;
}

}  // namespace twinstep::optimized

#include "optimized/parts.h"

#include "optimized/model/transformer.h"
#include "optimized/packing/data_cursor.h"
#include "optimized/zero/resident_optimizer.h"

namespace twinstep::optimized {

Parts standard_parts(const TrainingSpec& spec, const Corpus& corpus, int64_t documents_taken,
                     Backend& backend, int rank) {
  using Documents = std::span<const Document>;
  return {
      .cursor = [at = DataCursor(corpus, spec, documents_taken)]() mutable { return at.next(); },
      .packer = [spec, rank](Documents documents) { return packs_of_rank(documents, spec, rank); },
      .collator = standard_collator(spec),
      .loss_weights = [](const MicroBatch&, const MicroBatchStream&) { return LossWeights{}; },
      .model = std::bind_front(&Transformer::forward_backward,
                               std::make_shared<Transformer>(spec, backend)),
      .flop_counter = std::bind_front(&FlopCounter::of_micro_batch, FlopCounter(spec.model)),
      .divisor = [](const StepSums& sums) -> std::optional<double> {
        if (sums.denominator == 0) return std::nullopt;
        return sums.denominator;
      },
      .schedule =
          [spec](const Progress& progress) {
            return scheduled_rate(spec.optimizer, progress.updates, spec.steps);
          },
      .update_rule = [spec](auto... scalars) { return UpdateRule(spec.optimizer, scalars...); },
      .optimizer =
          [spec](const Partition& partition, const StateSource& source) {
            return make_optimizer(partition, spec.optimizer, source);
          }};
}

}  // namespace twinstep::optimized

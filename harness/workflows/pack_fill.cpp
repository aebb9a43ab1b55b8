#include "harness/workflows/pack_fill.h"

#include "optimized/accumulation/micro_batch_stream.h"
#include "optimized/packing/data_cursor.h"

namespace twinstep {

PackFill pack_fill(const Job& job) {
  constexpr size_t kEnoughPacks = 1000;
  TrainingSpec training = job.scenario.training;
  PackFill fill{.capacity = training.batch.micro_batch_tokens};
  optimized::DataCursor cursor(*job.dataset, training);
  for (int64_t taken = 0; taken < training.steps && fill.tokens.size() < kEnoughPacks; ++taken) {
    for (const ScriptEvent& event : job.scenario.events) {
      if (event.after_step == taken)
        training.zero.ranks = event.ranks.value_or(training.zero.ranks);
    }
    const std::vector<Document> documents = cursor.next();
    for (int rank = 0; rank < training.zero.ranks; ++rank) {
      for (const optimized::Pack& pack : optimized::packs_of_rank(documents, training, rank)) {
        if (pack.empty()) continue;
        const optimized::MicroBatch batch = optimized::standard_collator(training)(documents, pack);
        int64_t tokens = 0;
        for (size_t i = 0; i < pack.size(); ++i) tokens += batch.lengths[i] - batch.shared[i];
        fill.tokens.push_back(tokens);
        fill.padding.push_back(std::ssize(batch.tokens) - tokens);
      }
    }
  }
  return fill;
}

}  // namespace twinstep

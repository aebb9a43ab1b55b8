#include "reference/progress.h"

namespace twinstep::reference {
namespace {

// The published estimates, each as its authors write it (docs/reference/trainer.md).
Flops estimated_flops(const ModelSpec& model, const std::vector<Document>& documents) {
  const FlopCount l = std::ssize(model.layers);
  const FlopCount h = model.hidden_size;
  const FlopCount v = model.vocab_size;
  const int64_t tables = (model.tied_head ? 1 : 2) * model.vocab_size +
                         (model.learned_positions ? model.max_positions : 0);
  const FlopCount n = parameter_count(model) - tables * model.hidden_size;
  FlopCount lhq;
  for (const LayerSpec& layer : model.layers)
    lhq += layer.attention.heads * layer.attention.head_dim;

  Flops flops;
  for (const Document& document : documents) {
    const FlopCount s = document.length();
    flops.six_nd += 6 * n * s;
    flops.megatron += s * h * (16 * l * (6 * h + s) + 6 * v);
    flops.palm += (6 * (n + v * h) + 12 * lhq * s) * s;
  }
  return flops;
}

}  // namespace

std::vector<Document> documents_of_step(const TrainingSpec& spec, const Corpus& corpus,
                                        int64_t step) {
  const int64_t per_step = spec.batch.documents;
  const int64_t steps_per_epoch = (corpus.size() + per_step - 1) / per_step;
  const int64_t epoch = (step - 1) / steps_per_epoch;
  const int64_t first = (step - 1) % steps_per_epoch * per_step;
  const EpochOrder order(corpus.size(), spec.shuffle, spec.seed, epoch);

  std::vector<Document> documents;
  for (int64_t i = first; i < std::min(first + per_step, corpus.size()); ++i) {
    documents.push_back(corpus.document(order[i]));
  }
  return documents;
}

Progress first_progress(const TrainingSpec& spec) {
  return {.flops = {.needed = spec.earlier_flops},
          .loss_scale = spec.precision == Precision::fp16 ? spec.loss_scale.initial : 1};
}

Progress advance(Progress progress, const TrainingSpec& spec,
                 const std::vector<Document>& documents, FlopCount needed_flops, Outcome outcome) {
  progress.steps += 1;
  progress.updates += outcome == Outcome::updated ? 1 : 0;
  progress.flops.needed += needed_flops;
  progress.flops += estimated_flops(spec.model, documents);
  for (const Document& document : documents) {
    progress.documents += 1;
    progress.tokens += document.length();
    progress.targets += document.targets();
  }

  if (spec.precision != Precision::fp16 || outcome == Outcome::no_targets) return progress;
  if (outcome == Outcome::overflow) {
    progress.loss_scale /= 2;
    progress.steps_at_scale = 0;
  } else if (++progress.steps_at_scale == spec.loss_scale.growth_interval) {
    progress.loss_scale *= 2;
    progress.steps_at_scale = 0;
  }
  return progress;
}

}  // namespace twinstep::reference

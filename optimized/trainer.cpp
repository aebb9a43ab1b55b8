#include "optimized/trainer.h"
#include "optimized/model/layout.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

using Part = ZeroOptimizer::Part;

RankTrainer::RankTrainer(const TrainingSpec& spec, const Corpus& corpus, const Start& start,
                         Backend& backend, Group& group)
    : RankTrainer(spec,
                  standard_parts(spec, corpus, start.documents_taken(), backend, group.rank()),
                  start, backend, group) {}

RankTrainer::RankTrainer(const TrainingSpec& spec, Parts parts, const Start& start,
                         Backend& backend, Group& group)
    : spec_(spec),
      scaler_(spec),
      progress_(start.progress.value_or(
          Progress{.flops = {.needed = spec.earlier_flops}, .loss_scale = scaler_.first_scale()})),
      parts_(std::move(parts)),
      partition_(ModelLayout(spec.model).buckets, spec.zero, spec.precision, backend, group),
      optimizer_(std::exchange(parts_.optimizer, {})(partition_, start.state)),
      state_bytes_(optimizer_->held_bytes()) {
  TORCH_CHECK(group.size() == spec.zero.ranks, "RankTrainer: the group has ", group.size(),
              " ranks, and zero.ranks is ", spec.zero.ranks);
}

StepSummary RankTrainer::take_step(StepRecord* record) {
  MicroBatchStream stream = in_span("pack", [&] { return stream_of(parts_.cursor()); });
  const double loss_factor = scaler_.backward_factor(progress_, stream.expected_denominator());
  const StepSums own = accumulate(stream, loss_factor, record);
  const StepSums sums = in_span("reduce", [&] { return own.over_ranks(partition_.group); });

  const Span span("optimizer");

  StepSummary summary{.step = progress_.steps + 1, .lr = parts_.schedule(progress_)};
  Outcome outcome = Outcome::no_targets;
  if (const std::optional<double> divisor = parts_.divisor(sums)) {
    // The step's one division. The optimizer's kernel applies it as it reads the gradient.
    const double scale = 1 / (loss_factor * *divisor);
    // An overflow on any rank is in the reduced gradient, so all ranks see it in this norm.
    const double norm = optimizer_->gradient_norm() * scale;
    summary.loss = sums.loss / *divisor;
    outcome = scaler_.overflowed(norm) ? Outcome::overflow : Outcome::updated;
    if (outcome == Outcome::updated) {
      summary.grad_norm = norm;
      if (record != nullptr) {
        record->gradient = gather(Part::gradient);
        for (auto& [name, sum] : record->gradient) sum.mul_(scale);
      }
      optimizer_->step(parts_.update_rule(++progress_.updates, summary.lr, scale, norm));
    }
  }

  scaler_.advance(progress_, outcome);
  progress_.steps += 1;
  progress_.documents += sums.documents;
  progress_.tokens += sums.tokens;
  progress_.targets += sums.targets;
  progress_.flops += sums.flops;
  summary.outcome = outcome;
  summary.progress = progress_;
  return summary;
}

StepSums RankTrainer::accumulate(MicroBatchStream& stream, double loss_factor, StepRecord* record) {
  GradientReducer& gradients = optimizer_->gradients();
  in_span("optimizer", [&] { gradients.begin_step(); });
  StepSums sums;
  at::Tensor loss;  // stays on the device, so that no micro-batch waits to read it
  while (const std::optional<MicroBatch> batch = in_span("pack", [&] { return stream.next(); })) {
    gradients.begin_micro_batch(batch->last);
    const LossWeights weights = parts_.loss_weights(*batch, stream);
    const at::Tensor term =
        parts_.model(*batch, loss_factor * weights.backward, optimizer_->weights(), gradients);
    in_span("reduce", [&] { gradients.end_micro_batch(); });

    loss = loss.defined() ? loss.add(term, weights.logged) : term.mul(weights.logged);
    sums.count(*batch, parts_.flop_counter(*batch));
    const StateBytes held = optimizer_->held_bytes();
    state_bytes_ = {std::max(state_bytes_.device, held.device),
                    std::max(state_bytes_.host, held.host)};
    if (record == nullptr || batch->tokens.empty()) continue;
    std::ranges::move(unpack(*batch), std::back_inserter(record->documents));
    record->micro_batches = record->micro_batches.value_or(0) + 1;
  }
  sums.loss = loss.item<double>();
  sums.flops.executed = partition_.backend.kernels().take_executed();
  return sums;
}

MicroBatchStream RankTrainer::stream_of(std::vector<Document> documents) const {
  std::vector<Pack> packs = parts_.packer(documents);
  return {std::move(documents), std::move(packs), parts_.collator, spec_.loss.weighting};
}

void RankTrainer::warm_up() {
  auto ahead = parts_.cursor;
  GradientReducer& gradients = optimizer_->gradients();
  gradients.begin_step();
  gradients.begin_micro_batch(/*last=*/true);
  parts_.model(stream_of(ahead()).next().value_or(MicroBatch{}), 1, optimizer_->weights(),
               gradients);
  gradients.end_micro_batch();
  partition_.backend.kernels().take_executed();
}

StepRecord RankTrainer::recorded_step() {
  StepRecord record;
  record.before = gather_state();
  record.summary = take_step(&record);
  record.after = gather_state();
  record.working_weights = {gather(Part::working_weights)};
  return record;
}

void RankTrainer::for_each_bucket(const std::function<void(const OptimizerState&)>& visit) {
  for (size_t bucket = 0; bucket < partition_.plan.buckets(); ++bucket) {
    visit({optimizer_->gather(Part::weights, bucket), optimizer_->gather(Part::m, bucket),
           optimizer_->gather(Part::v, bucket)});
  }
}

TensorMap RankTrainer::gather(Part part) {
  const bool keep = partition_.group.rank() == 0 || part == Part::working_weights;
  TensorMap tensors;
  for (size_t bucket = 0; bucket < partition_.plan.buckets(); ++bucket) {
    TensorMap of_bucket = optimizer_->gather(part, bucket);
    if (keep) tensors.merge(of_bucket);
  }
  return tensors;
}

OptimizerState RankTrainer::gather_state() {
  return {gather(Part::weights), gather(Part::m), gather(Part::v)};
}

}  // namespace twinstep::optimized

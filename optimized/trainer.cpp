#include "optimized/trainer.h"

#include "optimized/accumulation/accumulate.h"
#include "optimized/backend/span.h"
#include "optimized/model/layout.h"

namespace twinstep::optimized {
namespace {

using Part = ZeroOptimizer::Part;

void add_evidence(const MicroBatch& batch, const ObjectiveSpec& objective, StepRecord& record) {
  std::ranges::move(unpack(batch, objective), std::back_inserter(record.documents));
  record.micro_batches = record.micro_batches.value_or(0) + 1;
  std::vector<int64_t>& rows = record.rows.emplace_back();
  for (size_t i = 1; i < batch.bounds.size(); ++i)
    rows.push_back(batch.bounds[i] - batch.bounds[i - 1]);
}

}  // namespace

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
  optimizer_->start_update();
  MicroBatchStream stream = in_span("pack", [&] { return stream_of(parts_.cursor()); });
  const double loss_factor = scaler_.backward_factor(progress_, stream.expected_denominator());
  const StepSums own = run_micro_batches(stream, loss_factor, record);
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

StepSums RankTrainer::run_micro_batches(MicroBatchStream& stream, double loss_factor,
                                        StepRecord* record) {
  GradientReducer& gradients = optimizer_->gradients();
  StepSums sums;
  const double loss = accumulate(gradients, stream.packs().size(), [&](size_t) {
    note_held_bytes();
    MicroBatch batch = in_span("pack", [&] { return stream.next().value_or(MicroBatch{}); });
    if (record != nullptr && spec_.objective.takes_rollouts())
      batch.losses = std::make_shared<std::vector<float>>();
    const LossWeights weights = parts_.loss_weights(batch, stream);
    const at::Tensor term =
        parts_.model(batch, loss_factor * weights.backward, optimizer_->weights(), gradients);
    sums.count(batch, parts_.flop_counter(batch));
    if (record != nullptr && !batch.tokens.empty()) add_evidence(batch, spec_.objective, *record);
    return term.mul(weights.logged);
  });
  note_held_bytes();
  sums.loss = loss;
  sums.flops.executed = partition_.backend.kernels().take_executed();
  return sums;
}

void RankTrainer::note_held_bytes() {
  const StateBytes held = optimizer_->held_bytes();
  state_bytes_ = {std::max(state_bytes_.device, held.device),
                  std::max(state_bytes_.host, held.host)};
}

MicroBatchStream RankTrainer::stream_of(std::vector<Document> documents) const {
  std::vector<Pack> packs = parts_.packer(documents);
  return {std::move(documents), std::move(packs), parts_.collator, spec_.objective.weighting};
}

void RankTrainer::warm_up() {
  auto ahead = parts_.cursor;
  GradientReducer& gradients = optimizer_->gradients();
  const MicroBatch batch = stream_of(ahead()).next().value_or(MicroBatch{});
  accumulate(gradients, 1,
             [&](size_t) { return parts_.model(batch, 1, optimizer_->weights(), gradients); });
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
    visit({optimizer_->gather(Part::weights, bucket), optimizer_->gather_slots(bucket)});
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
  OptimizerState state{.weights = gather(Part::weights)};
  for (size_t bucket = 0; bucket < partition_.plan.buckets(); ++bucket) {
    const OptimizerState of_bucket{.slots = optimizer_->gather_slots(bucket)};
    if (partition_.group.rank() == 0) state.merge(of_bucket);
  }
  return state;
}

}  // namespace twinstep::optimized

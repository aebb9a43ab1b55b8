#include "harness/ranks/tap_listener.h"

#include "harness/input/trace/module_json.h"
#include "harness/judge/modules/head_meter.h"
#include "harness/judge/modules/module_check.h"
#include "harness/judge/noise/allowance.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

namespace twinstep {
namespace {

// Of a probability in fp32: its logit may be some tens, and that is rounded too.
constexpr double kSoftmaxBias = 0x1p-15;

at::Tensor host_copy(const at::Tensor& x) {
  return x.to(at::kCPU, x.scalar_type(), /*non_blocking=*/false, /*copy=*/true,
              at::MemoryFormat::Contiguous);
}

}  // namespace

TapListener::TapListener(const TrainingSpec& spec, std::function<void()> on_progress)
    : spec_(spec), on_progress_(std::move(on_progress)), layout_(spec.model) {}

void TapListener::begin(const optimized::MicroBatch& batch, double loss_factor) {
  batch_ = batch;
  targets_ = optimized::MergedTargets(batch);
  loss_factor_ = loss_factor;
  parts_.assign(layout_.buckets.size(), {});
  targets_done_ = 0;
  ++micro_batches_;
}

void TapListener::value(Point point, const at::Tensor& tensor) {
  TappedPart& part = parts_[part_];
  const at::Tensor copy = host_copy(tensor);
  if (!part.values.emplace(point, copy).second) part.recomputed[point] = copy;
  const bool follows_block = part_ > 1 && part_ < layout_.output_bucket();
  if (point == Point::input && follows_block) parts_[part_ - 1].values.emplace(Point::output, copy);
}

void TapListener::gradient(Point point, const at::Tensor& tensor) {
  TappedPart& part = parts_[part_];
  const at::Tensor copy = host_copy(tensor);
  if (!part.gradients.emplace(point, copy).second) part.gradients_afterwards[point] = copy;
}

void TapListener::open(size_t bucket, const optimized::BucketView& view) {
  if (view.weights.defined())
    parts_[part_].weights.merge(parameters_in(bucket, host_copy(view.weights)));
  if (view.gradient.defined()) open_.push_back({bucket, view.gradient, host_copy(view.gradient)});
}

TensorMap TapListener::parameters_in(size_t bucket, const at::Tensor& flat) const {
  TensorMap tensors;
  int64_t offset = 0;
  for (const Parameter& each : layout_.buckets[bucket]) {
    tensors[each.name] = flat.narrow(0, offset, each.size()).view(each.shape);
    offset += each.size();
  }
  return tensors;
}

void TapListener::take_gradients(TappedPart& part) {
  for (const auto& [index, gradient, before] : std::exchange(open_, {})) {
    const at::Tensor after = gradient.cpu();
    part.added.merge(parameters_in(index, after - before));
    part.total = std::hypot(part.total, reference::global_norm(parameters_in(index, after)));
  }
  for (const auto& [name, added] : part.added) {
    sum_[name] = sum_.contains(name) ? sum_[name].add_(added) : added.clone();
    magnitudes_[name] += reference::l2_norm(added);
  }
}

TappedRows TapListener::rows_of_batch() const {
  TappedRows rows{.ids = at::tensor(batch_.tokens), .targets = at::tensor(targets_.distinct_rows)};
  std::vector<int64_t> positions;
  std::vector<int64_t> lengths;
  optimized::for_each_path(batch_, [&](size_t i, const std::vector<int64_t>& path) {
    const int64_t shared = batch_.shared[i];
    const int64_t length = std::ssize(path);
    if (shared < length) rows.documents.push_back({at::tensor(path), shared});
    for (int64_t position = shared; position < length; ++position) positions.push_back(position);
    lengths.resize(positions.size(), length);
  });
  if (positions != batch_.positions) rows.documents.clear();
  positions.resize(batch_.tokens.size());
  lengths.resize(batch_.tokens.size());
  rows.places = at::stack({at::tensor(positions), at::tensor(lengths)}).to(at::kDouble);
  return rows;
}

TappedRows TapListener::next_targets(int64_t count) {
  const int64_t first = std::exchange(targets_done_, targets_done_ + count);
  const auto chunk = [&](const auto& all) { return at::tensor(all).narrow(0, first, count); };
  std::vector<double> rollouts;
  for (int64_t i = first; i < first + count && !targets_.rollouts.empty(); ++i) {
    const auto [advantage, old_log_prob] = targets_.rollouts[i];
    rollouts.insert(rollouts.end(), {advantage, old_log_prob, NAN});
  }
  return {.places = rows_of_batch().places.index_select(1, chunk(targets_.rows)),
          .ids = chunk(targets_.ids),
          .weights = chunk(targets_.weights).to(at::kDouble) * loss_factor_,
          .rollouts = rollouts.empty() ? at::Tensor() : at::tensor(rollouts).view({count, 3})};
}

void TapListener::finish() {
  TappedPart part = std::exchange(parts_[part_], {});
  part.index = part_;
  take_gradients(part);
  if (batch_.tokens.empty()) return;
  const bool is_head = part_ == layout_.output_bucket();
  part.rows = is_head ? next_targets(part.values.at(Point::input).size(0)) : rows_of_batch();
  if (is_head) settle_ties(spec_.objective, part);
  if (is_head) weight_readings_.push_back(read_target_weights(spec_, part));

  const auto [forward, backward] = measure_part(spec_, part);
  of_micro_batch_.forward.insert(of_micro_batch_.forward.begin(), forward.begin(), forward.end());
  of_micro_batch_.backward.insert(of_micro_batch_.backward.end(), backward.begin(), backward.end());
  if (part_ == optimized::ModelLayout::kEmbeddingBucket) end_micro_batch();
  on_progress_();
}

void TapListener::end_micro_batch() {
  const auto [forward, backward] = std::exchange(of_micro_batch_, {});
  for (const auto* some : {&forward, &backward})
    measures_.insert(measures_.end(), some->begin(), some->end());
  measures_ = worst_of_each_module(measures_);
  if (weight_readings_.empty()) return;

  const at::Tensor readings = at::cat(std::exchange(weight_readings_, {}), 1)
                                  .index_select(1, at::tensor(targets_.of_target));
  const bool by_token = spec_.objective.weighting == Weighting::token;
  for (size_t i = 1; i < batch_.target_bounds.size(); ++i) {
    const int64_t first = batch_.target_bounds[i - 1];
    const int64_t count = batch_.target_bounds[i] - first;
    if (count <= 0) continue;
    const at::Tensor sums = readings.narrow(1, first, count).sum(1);
    const auto [found, rounded, logits] =
        std::array{sums[0].item<double>(), sums[1].item<double>(), sums[2].item<double>()};
    const double meant =
        batch_.target_weights[first] * loss_factor_ * static_cast<double>(by_token ? 1 : count);
    const bool legible = rounded > 0 && std::isfinite(found);
    weights_.push_back({.weight = legible ? meant * found / rounded : meant,
                        .count = by_token ? count : 1,
                        .doubt = legible
                                     ? kNoiseMultiple * chain_roundoff(dtype_of(spec_.precision)) /
                                           std::sqrt(logits)
                                     : 1,
                        .bias = kSoftmaxBias});
  }
}

void TapListener::report(Message& reply) {
  reply.body["taps"] = {{"modules", modules_json(measures_, reply.tensors)},
                        {"weights", weights_json(weights_)},
                        {"micro_batches", micro_batches_},
                        {"magnitudes", magnitudes_}};
  add_with_prefix(reply.tensors, "sum/", sum_);
}

void add_tap_reports(const std::vector<Message>& replies, StepRecord& record) {
  SumEvidence& summing = record.summing;
  double additions = 0;
  for (const Message& reply : replies) {
    if (!reply.body.contains("taps")) continue;
    const Json& body = reply.body["taps"];
    Settings taps(body, "a rank's taps");
    std::ranges::move(read_modules(taps, reply.tensors), std::back_inserter(record.modules));
    std::ranges::move(read_weights(taps), std::back_inserter(summing.weights));
    additions += body.at("micro_batches").get<double>();
    for (const auto& [name, own] : with_prefix(reply.tensors, "sum/")) {
      summing.sum[name] = summing.sum.contains(name) ? summing.sum[name].add_(own) : own;
      summing.rounding[name] += body.at("magnitudes").at(name).get<double>();
    }
  }
  for (auto& [name, rounding] : summing.rounding)
    rounding *= chain_roundoff(at::kFloat) * std::sqrt(additions);
}

}  // namespace twinstep

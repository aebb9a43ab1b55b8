#include "optimized/model/transformer.h"

#include "optimized/backend/span.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/add.h>
#include <ATen/ops/index_select.h>

#include <algorithm>
#include <bit>

namespace twinstep::optimized {

Transformer::Transformer(const TrainingSpec& spec, Backend& backend, Kernels& kernels)
    : backend_(backend), spec_(spec), layout_(spec.model), layers_(backend, kernels, spec) {
  for (size_t i = 0; i < model_.layers.size(); ++i) {
    blocks_.emplace_back(model_.layers[i], layout_.blocks[i], layers_);
  }
  for (const RopeSpec& rope : distinct_ropes(model_)) rotary_tables_.emplace_back(rope, backend);
}

at::Tensor Transformer::forward_backward(const MicroBatch& batch, double loss_factor,
                                         WeightStore& weights, GradientStore& gradients) {
  std::optional<Span> phase("forward");
  Workspace& workspace = layers_.workspace;
  const int64_t n = std::ssize(batch.tokens);
  reserve_workspace(n);
  Taps::tell(&Taps::begin, batch, loss_factor);
  const Workspace::Scope whole_pass(workspace);
  const auto new_rows = [&] { return workspace.take(n, model_.hidden_size); };
  const MergedTargets merged(batch);
  const bool only_targets = layers_.plan.leaves_out_rows(n, std::ssize(merged.distinct_rows));
  const DeviceBatch on_device(batch, merged, only_targets, spec_, loss_factor, workspace, backend_);
  const std::vector<RowContext> rows = row_contexts(batch, on_device);
  StreamGradient d_x{new_rows()};
  d_x.branch = layers_.plan.activations() == at::kFloat
                   ? d_x.stream
                   : layers_.new_activations(n, model_.hidden_size);

  // x[i] is the input of block i. With recomputation nothing else is kept for backward.
  std::vector<at::Tensor> x{embed(weights.acquire(ModelLayout::kEmbeddingBucket), on_device)};
  std::vector<Block::Saved> saved;
  Residual terms;  // of x[i]
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const BucketView bucket{.weights = weights.acquire(ModelLayout::block_bucket(i))};
    weights.prefetch(ModelLayout::block_bucket(i) + 1);
    Taps::tell(&Taps::enter, ModelLayout::block_bucket(i));
    x.push_back(rows[i].room_in(new_rows()));
    // The branches lie where their gradient will.
    const Residual out{spec_.recompute ? x[i + 1] : rows[i].room_in(new_rows()),
                       rows[i].room_in(d_x.branch)};
    if (spec_.recompute) {
      const Workspace::Scope dropped(workspace);
      blocks_[i].forward(bucket, rows[i], x[i], terms, out);
    } else {
      saved.push_back(blocks_[i].forward(bucket, rows[i], x[i], terms, out));
    }
    terms = out;
  }
  at::add_out(x.back(), terms.stream, terms.branch);
  tap_value(Point::output, x.back());

  phase.emplace("head and loss");
  at::Tensor loss = loss_and_backward(on_device, x.back(), rows.back().room_in(d_x.stream).zero_(),
                                      weights, gradients);
  if (d_x.rounded_copy().defined()) d_x.branch.copy_(d_x.stream);
  if (batch.losses) {
    const at::Tensor losses = on_device.losses.cpu();
    for (const int64_t i : merged.of_target)
      batch.losses->push_back(losses.const_data_ptr<float>()[i]);
  }

  phase.emplace("backward");
  for (size_t i = blocks_.size(); i-- > 0;) {
    const Workspace::Scope scope(workspace);
    const size_t index = ModelLayout::block_bucket(i);
    const BucketView bucket{weights.acquire(index), gradients.open(index)};
    if (i > 0) weights.prefetch(index - 1);
    Taps::tell(&Taps::enter, index);
    Taps::tell(&Taps::open, index, bucket);
    blocks_[i].backward(bucket, rows[i],
                        spec_.recompute ? blocks_[i].recompute(bucket, rows[i], x[i]) : saved[i],
                        d_x);
    Taps::tell(&Taps::finish);
    gradients.close(index);
  }
  embed_backward(gradients.open(ModelLayout::kEmbeddingBucket), on_device, d_x.stream);
  gradients.close(ModelLayout::kEmbeddingBucket);
  return loss;
}

// The rows are rounded up to a power of two, so that the workspace grows a few times at most.
void Transformer::reserve_workspace(int64_t rows) {
  if (rows <= reserved_rows_) return;
  const auto rounded = static_cast<int64_t>(std::bit_ceil<uint64_t>(rows));
  reserved_rows_ = std::max(rows, std::min(rounded, spec_.batch.micro_batch_tokens));
  layers_.workspace.reserve(std::llround(layers_.plan.workspace_bytes(reserved_rows_)));
  backend_.set_aside(std::llround(layers_.plan.attention_bytes(reserved_rows_)));
}

// The last norm, the head and the loss, on the rows that have a target. Fills those rows of d_x.
// Both x and d_x may have no others.
at::Tensor Transformer::loss_and_backward(const DeviceBatch& batch, const at::Tensor& x,
                                          const at::Tensor& d_x, WeightStore& weights,
                                          GradientStore& gradients) {
  Workspace& workspace = layers_.workspace;
  const ActivationPlan& plan = layers_.plan;
  const Workspace::Scope scope(workspace);
  const auto view = [&](size_t index) {
    return BucketView{weights.acquire(index), gradients.open(index)};
  };
  const BucketView output = view(layout_.output_bucket());
  const BucketView head = model_.tied_head ? view(ModelLayout::kEmbeddingBucket) : output;
  weights.prefetch(layout_.output_bucket() - 1);

  const int64_t targets = batch.losses.numel();
  const bool in_place = !batch.target_places.defined();
  const int64_t at_once = plan.head_rows_at_once(targets, reserved_rows_);
  for (int64_t first = 0; first < targets; first += at_once) {
    const Workspace::Scope chunk_scope(workspace);
    const int64_t count = std::min(at_once, targets - first);
    const auto chunk = [&](const at::Tensor& all) {
      return all.defined() ? all.narrow(0, first, count) : all;
    };
    const auto new_logits = [&](at::ScalarType dtype) {
      return workspace.take(count, plan.logits_stride(), dtype).narrow(1, 0, model_.vocab_size);
    };

    Taps::tell(&Taps::enter, layout_.output_bucket());
    Taps::tell(&Taps::open, layout_.output_bucket(), output);
    if (model_.tied_head) Taps::tell(&Taps::open, ModelLayout::kEmbeddingBucket, head);
    at::Tensor chosen = in_place ? chunk(x) : workspace.take(count, model_.hidden_size);
    if (!in_place) at::index_select_out(chosen, x, 0, chunk(batch.target_places));
    const Normed normed = layers_.norm(layout_.final_norm, output, chosen);
    const at::Tensor logits = new_logits(plan.activations());
    layers_.linear(layout_.head, head, normed.output, logits);
    tap_value(Point::input, chosen);
    tap_value(Point::head_normed, normed.output);
    tap_value(Point::logits, logits);

    const at::Tensor d_logits_w =
        plan.working() == plan.activations() ? logits : new_logits(plan.working());
    in_span("cross entropy", [&] {
      const auto& [ids, weights_of_ids, rollouts] = batch.targets;
      layers_.kernels.loss(spec_.objective, logits,
                           {chunk(ids), chunk(weights_of_ids), chunk(rollouts)},
                           chunk(batch.losses), d_logits_w);
    });
    const at::Tensor d_normed =
        layers_.linear_backward(layout_.head, head, normed.output, d_logits_w);
    tap_gradient(Point::logits, d_logits_w);
    tap_gradient(Point::head_normed, d_normed);
    const at::Tensor d_chosen = in_place ? chunk(d_x) : workspace.take(count, model_.hidden_size);
    layers_.norm_backward(layout_.final_norm, output, normed, {.out = d_normed, .input = d_chosen});
    if (batch.target_order.defined()) {
      layers_.kernels.add_rows(d_x, chunk(batch.target_places),
                               batch.target_order.narrow(0, 0, count), d_chosen, 1);
    } else if (!in_place) {
      d_x.index_copy_(0, chunk(batch.target_places), d_chosen);
    }
    tap_gradient(Point::input, d_chosen);
    Taps::tell(&Taps::finish);
  }
  gradients.close(layout_.output_bucket());
  return (batch.losses.to(at::kDouble) * batch.target_weights).sum();
}

at::Tensor Transformer::embed(const at::Tensor& bucket, const DeviceBatch& batch) {
  const Span span("embedding");
  at::Tensor x = layers_.workspace.take(batch.tokens.size(0), model_.hidden_size);
  layers_.kernels.look_up(x, layout_.token_embedding.in(bucket), batch.tokens,
                          model_.embedding_scale, /*accumulate=*/false);
  if (model_.learned_positions) {
    layers_.kernels.look_up(x, layout_.position_embedding.in(bucket), batch.positions, 1,
                            /*accumulate=*/true);
  }
  Taps::tell(&Taps::enter, ModelLayout::kEmbeddingBucket);
  Taps::tell(&Taps::open, ModelLayout::kEmbeddingBucket, BucketView{.weights = bucket});
  tap_value(Point::output, x);
  return x;
}

void Transformer::embed_backward(const at::Tensor& gradient, const DeviceBatch& batch,
                                 const at::Tensor& d_x) const {
  const Span span("embedding");
  Taps::tell(&Taps::enter, ModelLayout::kEmbeddingBucket);
  Taps::tell(&Taps::open, ModelLayout::kEmbeddingBucket, BucketView{.gradient = gradient});
  tap_gradient(Point::output, d_x);
  if (model_.learned_positions) {
    layers_.kernels.add_rows(layout_.position_embedding.in(gradient), batch.positions,
                             batch.position_order, d_x, 1);
  }
  layers_.kernels.add_rows(layout_.token_embedding.in(gradient), batch.tokens, batch.token_order,
                           d_x, model_.embedding_scale);
  Taps::tell(&Taps::finish);
}

// One for each layer. Layers with the same rotary positions share their cosines and sines.
std::vector<RowContext> Transformer::row_contexts(const MicroBatch& batch,
                                                  const DeviceBatch& on_device) {
  std::vector<RowContext> contexts(blocks_.size(), {on_device.branches, on_device.groups});
  if (batch.positions.empty()) return contexts;
  contexts.back().wanted = on_device.wanted;
  for (RotaryTable& table : rotary_tables_) {
    const at::Tensor cos_sin =
        layers_.workspace.take(std::ssize(batch.positions), table.spec().width);
    table.look_up(on_device.positions, std::ranges::max(batch.positions) + 1, cos_sin);
    for (size_t i = 0; i < contexts.size(); ++i) {
      if (model_.layers[i].attention.rope == table.spec()) contexts[i].cos_sin = cos_sin;
    }
  }
  return contexts;
}

}  // namespace twinstep::optimized

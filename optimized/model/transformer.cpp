#include "optimized/model/transformer.h"

#include "optimized/model/workspace_size.h"
#include "optimized/backend/span.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>
#include <numbers>

namespace twinstep::optimized {
namespace {

// Of each pair of a head's elements, in radians a position.
std::vector<double> angular_speeds(const ModelSpec& model) {
  const at::Tensor pairs = at::arange(model.head_dim / 2, at::kDouble);
  const at::Tensor plain = at::pow(model.rope_theta, -2 * pairs / model.head_dim);
  std::vector<double> speeds(plain.data_ptr<double>(), plain.data_ptr<double>() + plain.numel());
  if (!model.rope_scaling) return speeds;
  const auto& [factor, low, high, positions] = *model.rope_scaling;
  for (double& speed : speeds) {
    const double turns = speed * static_cast<double>(positions) / (2 * std::numbers::pi);
    if (turns < high)
      speed = std::lerp(speed / factor, speed, std::max(turns - low, 0.0) / (high - low));
  }
  return speeds;
}

}  // namespace

Transformer::Transformer(const TrainingSpec& spec, Backend& backend)
    : model_(spec.model),
      recompute_(spec.recompute),
      micro_batch_tokens_(spec.batch.micro_batch_tokens),
      layout_(spec.model),
      layers_(backend, dtype_of(spec.precision), spec.model.norm_eps),
      block_(spec.model, layout_.block, layers_) {}

at::Tensor Transformer::forward_backward(const MicroBatch& batch, double loss_factor,
                                         WeightStore& weights, GradientStore& gradients) {
  std::optional<Span> phase("forward");
  Workspace& workspace = layers_.workspace;
  reserve_workspace(std::ssize(batch.tokens));
  const Workspace::Scope whole_pass(workspace);
  const auto new_rows = [&] {
    return workspace.take(std::ssize(batch.tokens), model_.hidden_size);
  };
  const at::Tensor tokens = upload(batch.tokens);
  const at::Tensor positions = upload(batch.positions);
  const RowContext rows{batch.bounds, rotary_angles(batch, positions)};

  // x[i] is the input of block i. With recomputation nothing else is kept for backward.
  std::vector<at::Tensor> x{
      embed(weights.acquire(ModelLayout::kEmbeddingBucket), tokens, positions)};
  std::vector<Block::Saved> saved;
  for (int64_t i = 0; i < model_.layers; ++i) {
    const BucketView bucket{.weights = weights.acquire(ModelLayout::block_bucket(i))};
    weights.prefetch(ModelLayout::block_bucket(i) + 1);
    x.push_back(new_rows());
    if (recompute_) {
      const Workspace::Scope dropped(workspace);
      block_.forward(bucket, rows, x[i], x[i + 1]);
    } else {
      saved.push_back(block_.forward(bucket, rows, x[i], x[i + 1]));
    }
  }

  phase.emplace("head and loss");
  const at::Tensor d_x = new_rows().zero_();
  at::Tensor loss = loss_and_backward(batch, loss_factor, x.back(), d_x, weights, gradients);

  phase.emplace("backward");
  for (int64_t i = model_.layers - 1; i >= 0; --i) {
    const Workspace::Scope scope(workspace);
    const size_t index = ModelLayout::block_bucket(i);
    const BucketView bucket{weights.acquire(index), gradients.open(index)};
    if (i > 0) weights.prefetch(index - 1);
    block_.backward(bucket, rows, recompute_ ? block_.forward(bucket, rows, x[i], {}) : saved[i],
                    d_x);
    gradients.close(index);
  }
  embed_backward(gradients.open(ModelLayout::kEmbeddingBucket), tokens, positions, d_x);
  gradients.close(ModelLayout::kEmbeddingBucket);
  return loss;
}

// For up to twice the rows, so that it grows a few times at most.
void Transformer::reserve_workspace(int64_t rows) {
  const auto rounded = static_cast<int64_t>(std::bit_ceil<uint64_t>(rows));
  const int64_t planned = std::max(rows, std::min(rounded, micro_batch_tokens_));
  layers_.workspace.reserve(
      std::llround(workspace_bytes(model_, precision_of(layers_.working), recompute_, planned)));
}

// The last norm, the head and the loss, on the rows that have a target. Fills those rows of d_x.
at::Tensor Transformer::loss_and_backward(const MicroBatch& batch, double loss_factor,
                                          const at::Tensor& x, const at::Tensor& d_x,
                                          WeightStore& weights, GradientStore& gradients) {
  Workspace& workspace = layers_.workspace;
  const Workspace::Scope scope(workspace);
  const auto view = [&](size_t index) {
    return BucketView{weights.acquire(index), gradients.open(index)};
  };
  const BucketView output = view(layout_.output_bucket());
  const BucketView head = model_.tied_head ? view(ModelLayout::kEmbeddingBucket) : output;
  weights.prefetch(layout_.output_bucket() - 1);

  const int64_t targets = std::ssize(batch.target_rows);
  const at::Tensor target_rows = upload(batch.target_rows);
  const at::Tensor target_ids = upload(batch.target_ids);
  const at::Tensor target_weights = upload(batch.target_weights);
  const at::Tensor scaled_weights = target_weights * loss_factor;
  const at::Tensor losses = workspace.take(targets, 1).flatten();

  const int64_t at_once = head_rows_at_once(targets, model_.vocab_size);
  for (int64_t first = 0; first < targets; first += at_once) {
    const Workspace::Scope chunk_scope(workspace);
    const int64_t count = std::min(at_once, targets - first);
    const auto chunk = [&](const at::Tensor& all) { return all.narrow(0, first, count); };

    at::Tensor chosen = workspace.take(count, model_.hidden_size);
    at::index_select_out(chosen, x, 0, chunk(target_rows));
    const Normed normed = layers_.norm(layout_.final_norm, output, chosen);
    const at::Tensor logits = workspace.take(count, model_.vocab_size);
    layers_.linear(layout_.head, head, normed.output_w, logits);

    const at::Tensor d_logits_w = layers_.working == at::kFloat
                                      ? logits
                                      : workspace.take(count, model_.vocab_size, layers_.working);
    in_span("cross entropy", [&] {
      layers_.kernels.cross_entropy(logits, chunk(target_ids), chunk(scaled_weights), chunk(losses),
                                    d_logits_w);
    });
    const at::Tensor d_normed =
        layers_.linear_backward(layout_.head, head, normed.output_w, d_logits_w);
    const at::Tensor d_chosen = workspace.take(count, model_.hidden_size).zero_();
    layers_.norm_backward(layout_.final_norm, output, normed, d_normed, d_chosen);
    d_x.index_copy_(0, chunk(target_rows), d_chosen);
  }
  gradients.close(layout_.output_bucket());
  return (losses.to(at::kDouble) * target_weights).sum();
}

template <typename T>
at::Tensor Transformer::upload(const std::vector<T>& values) {
  const at::Tensor host = at::tensor(values);
  return layers_.workspace.take(host.numel(), 1, host.scalar_type()).flatten().copy_(host);
}

at::Tensor Transformer::embed(const at::Tensor& bucket, const at::Tensor& tokens,
                              const at::Tensor& positions) {
  const Span span("embedding");
  at::Tensor x = layers_.workspace.take(tokens.size(0), model_.hidden_size);
  const Workspace::Scope scope(layers_.workspace);
  at::Tensor rows_w = layers_.workspace.take(x.size(0), x.size(1), layers_.working);
  x.copy_(at::index_select_out(rows_w, layout_.token_embedding.in(bucket), 0, tokens));
  if (model_.family == Family::gpt2) {
    x.add_(at::index_select_out(rows_w, layout_.position_embedding.in(bucket), 0, positions));
  }
  return x;
}

void Transformer::embed_backward(const at::Tensor& gradient, const at::Tensor& tokens,
                                 const at::Tensor& positions, const at::Tensor& d_x) const {
  const Span span("embedding");
  if (model_.family == Family::gpt2) {
    layers_.kernels.add_rows(layout_.position_embedding.in(gradient), positions, d_x);
  }
  if (model_.padding_token) d_x.masked_fill_((tokens == *model_.padding_token).unsqueeze(1), 0);
  layers_.kernels.add_rows(layout_.token_embedding.in(gradient), tokens, d_x);
}

at::Tensor Transformer::rotary_angles(const MicroBatch& batch, const at::Tensor& positions) {
  if (model_.family != Family::llama || batch.positions.empty()) return {};
  const int64_t needed = std::ranges::max(batch.positions) + 1;
  if (!rotary_table_.defined() || rotary_table_.size(0) < needed) {
    const at::Tensor angles =
        at::arange(needed, at::kDouble).outer(at::tensor(angular_speeds(model_)));
    rotary_table_ = at::cat({angles.cos(), angles.sin()}, 1).to(positions.device(), at::kFloat);
  }
  at::Tensor cos_sin = layers_.workspace.take(positions.size(0), model_.head_dim);
  return at::index_select_out(cos_sin, rotary_table_, 0, positions);
}

}  // namespace twinstep::optimized

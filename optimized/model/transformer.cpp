#include "optimized/model/transformer.h"

#include "optimized/backend/span.h"
#include "optimized/model/workspace_size.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>

namespace twinstep::optimized {

Transformer::Transformer(const TrainingSpec& spec, Backend& backend)
    : model_(spec.model),
      objective_(spec.objective),
      recompute_(spec.recompute),
      micro_batch_tokens_(spec.batch.micro_batch_tokens),
      layout_(spec.model),
      layers_(backend, dtype_of(spec.precision), spec.model.norm) {
  for (size_t i = 0; i < model_.layers.size(); ++i) {
    blocks_.emplace_back(model_.layers[i], layout_.blocks[i], layers_);
  }
  for (const RopeSpec& rope : distinct_ropes(model_)) rotary_tables_.emplace_back(rope);
}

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
  const std::vector<RowContext> rows = row_contexts(batch, positions);

  // x[i] is the input of block i. With recomputation nothing else is kept for backward.
  std::vector<at::Tensor> x{
      embed(weights.acquire(ModelLayout::kEmbeddingBucket), tokens, positions)};
  std::vector<Block::Saved> saved;
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const BucketView bucket{.weights = weights.acquire(ModelLayout::block_bucket(i))};
    weights.prefetch(ModelLayout::block_bucket(i) + 1);
    x.push_back(new_rows());
    if (recompute_) {
      const Workspace::Scope dropped(workspace);
      blocks_[i].forward(bucket, rows[i], x[i], x[i + 1]);
    } else {
      saved.push_back(blocks_[i].forward(bucket, rows[i], x[i], x[i + 1]));
    }
  }

  phase.emplace("head and loss");
  const at::Tensor d_x = new_rows().zero_();
  at::Tensor loss = loss_and_backward(batch, loss_factor, x.back(), d_x, weights, gradients);

  phase.emplace("backward");
  for (size_t i = blocks_.size(); i-- > 0;) {
    const Workspace::Scope scope(workspace);
    const size_t index = ModelLayout::block_bucket(i);
    const BucketView bucket{weights.acquire(index), gradients.open(index)};
    if (i > 0) weights.prefetch(index - 1);
    blocks_[i].backward(bucket, rows[i],
                        recompute_ ? blocks_[i].forward(bucket, rows[i], x[i], {}) : saved[i], d_x);
    gradients.close(index);
  }
  embed_backward(gradients.open(ModelLayout::kEmbeddingBucket), tokens, positions, d_x);
  gradients.close(ModelLayout::kEmbeddingBucket);
  return loss;
}

// The rows are rounded up to a power of two, so that the workspace grows a few times at most.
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
    layers_.linear(layout_.head, head, normed.output, logits);

    const at::Tensor d_logits_w = layers_.working == at::kFloat
                                      ? logits
                                      : workspace.take(count, model_.vocab_size, layers_.working);
    in_span("cross entropy", [&] {
      layers_.kernels.cross_entropy(objective_, logits, chunk(target_ids), chunk(scaled_weights),
                                    chunk(losses), d_logits_w);
    });
    const at::Tensor d_normed =
        layers_.linear_backward(layout_.head, head, normed.output, d_logits_w);
    const at::Tensor d_chosen = workspace.take(count, model_.hidden_size);
    layers_.norm_backward(layout_.final_norm, output, normed, d_normed, d_chosen,
                          /*accumulate=*/false);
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
  if (model_.embedding_scale != 1) x.mul_(model_.embedding_scale);
  if (model_.learned_positions) {
    x.add_(at::index_select_out(rows_w, layout_.position_embedding.in(bucket), 0, positions));
  }
  return x;
}

void Transformer::embed_backward(const at::Tensor& gradient, const at::Tensor& tokens,
                                 const at::Tensor& positions, const at::Tensor& d_x) const {
  const Span span("embedding");
  if (model_.learned_positions) {
    layers_.kernels.add_rows(layout_.position_embedding.in(gradient), positions, d_x);
  }
  if (model_.embedding_scale != 1) d_x.mul_(model_.embedding_scale);
  if (model_.padding_token) d_x.masked_fill_((tokens == *model_.padding_token).unsqueeze(1), 0);
  layers_.kernels.add_rows(layout_.token_embedding.in(gradient), tokens, d_x);
}

// One for each layer. Layers with the same rotary positions share their cosines and sines.
std::vector<RowContext> Transformer::row_contexts(const MicroBatch& batch,
                                                  const at::Tensor& positions) {
  std::vector<RowContext> contexts(blocks_.size(), {.bounds = batch.bounds});
  if (batch.positions.empty()) return contexts;
  for (RotaryTable& table : rotary_tables_) {
    const at::Tensor cos_sin = layers_.workspace.take(positions.size(0), table.spec().width);
    table.look_up(positions, std::ranges::max(batch.positions) + 1, cos_sin);
    for (size_t i = 0; i < contexts.size(); ++i) {
      if (model_.layers[i].attention.rope == table.spec()) contexts[i].cos_sin = cos_sin;
    }
  }
  return contexts;
}

}  // namespace twinstep::optimized

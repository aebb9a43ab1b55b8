#include "optimized/backend/torch_kernels.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

namespace twinstep::optimized {
namespace {

at::Tensor row_means(const at::Tensor& x) { return x.mean(-1, /*keepdim=*/true); }

at::Tensor standardized(const Norm& norm) {
  return (norm.input - norm.statistics.narrow(-1, 0, 1)) * norm.statistics.narrow(-1, 1, 1);
}

at::Tensor activated(Activation kind, const at::Tensor& x) {
  return kind == Activation::silu ? at::silu(x) : at::gelu(x, "tanh");
}

// As `surrogate`: the losses and the slopes, each [rows, 1].
std::pair<at::Tensor, at::Tensor> surrogates(const at::Tensor& cross_entropy,
                                             const at::Tensor& rollouts, RatioBounds bounds) {
  const at::Tensor advantage = rollouts.narrow(1, 0, 1);
  const at::Tensor old = rollouts.narrow(1, 1, 1);
  const at::Tensor loss = -advantage * (-cross_entropy - old).exp().masked_fill(old.isnan(), 1);
  const at::Tensor least = (-advantage * bounds.high).where(advantage > 0, -advantage * bounds.low);
  const at::Tensor clipped = (loss <= least).logical_or(advantage == 0);
  return {least.where(clipped, loss), (-loss).masked_fill(clipped, 0)};
}

}  // namespace

at::Tensor attend_by_branch(const HeadViews& qkv, Branches branches, int64_t window, double scale) {
  const at::Tensor& q = qkv[0];
  // Wide, so that autograd sums the gradient of a shared key in fp32.
  const at::ScalarType wide = at::promoteTypes(q.scalar_type(), at::kFloat);
  const at::Tensor k = qkv[1].to(wide);
  const at::Tensor v = qkv[2].to(wide);
  const auto by_head = [](const at::Tensor& x) { return x.transpose(0, 1).unsqueeze(0); };
  std::vector<at::Tensor> outputs;
  for (int64_t i = 0; i < std::ssize(branches); ++i) {
    const Branch& branch = branches[i];
    const auto path_of = [&](const at::Tensor& x) {  // [1, heads, path_length, d]
      std::vector<at::Tensor> runs;
      for_each_run(branches, i, [&](int64_t row, int64_t, int64_t count) {
        runs.insert(runs.begin(), x.narrow(0, row, count));
      });
      return by_head((runs.size() == 1 ? runs[0] : at::cat(runs)).to(q.dtype()));
    };
    const int64_t length = branch.path_length();
    std::optional<at::Tensor> mask;
    if (window < length || branch.position > 0) {
      mask = at::ones({branch.rows(), length}, q.options().dtype(at::kBool))
                 .tril(branch.position)
                 .triu(branch.position + 1 - std::min(window, length));
    }
    const at::Tensor mixed = at::scaled_dot_product_attention(
        by_head(q.narrow(0, branch.first, branch.rows())), path_of(k), path_of(v), mask,
        /*dropout_p=*/0, /*is_causal=*/!mask, scale);
    outputs.push_back(mixed[0].transpose(0, 1));
  }
  return at::cat(outputs);
}

void TorchKernels::matmul_with_bias(const at::Tensor& out, const at::Tensor& x_w,
                                    const at::Tensor& weight_w, const at::Tensor& bias_w) {
  matmul(out, x_w, weight_w, /*accumulate=*/false);
  out.add_(bias_w);
}

void TorchKernels::add_column_sums(const at::Tensor& sums, const at::Tensor& terms) {
  sums.add_(terms.sum(0, /*keepdim=*/false, at::kFloat));
}

void TorchKernels::look_up(const at::Tensor& out, const at::Tensor& table_w,
                           const at::Tensor& indices, double scale, bool accumulate) {
  if (!accumulate) out.zero_();
  out.add_(table_w.index_select(0, indices), scale);
}

void TorchKernels::add_rows(const at::Tensor& table, const at::Tensor& indices,
                            const at::Tensor& order, const at::Tensor& rows, double scale) {
  // On CUDA this sorts the indices, where index_add_ would sum by atomics in any order.
  table.index_put_(c10::List<std::optional<at::Tensor>>({indices.index_select(0, order)}),
                   rows.index_select(0, order).mul_(scale), /*accumulate=*/true);
}

void TorchKernels::norm(const Norm& norm, const Residual& terms, const at::Tensor& out) {
  if (terms.stream.defined()) norm.input.copy_(terms.stream + terms.branch);
  const at::Tensor mean = norm.statistics.narrow(-1, 0, 1).zero_();
  if (norm.bias_w.defined()) mean.copy_(row_means(norm.input.to(at::kFloat)));
  norm.statistics.narrow(-1, 1, 1).copy_(
      (row_means((norm.input - mean).square()) + norm.eps).rsqrt());
  const at::Tensor scaled = standardized(norm) * norm.gain();
  out.copy_(norm.bias_w.defined() ? scaled + norm.bias_w : scaled);
}

void TorchKernels::norm_backward(const Norm& norm, const NormGradients& d) {
  const auto over_rows = [](const at::Tensor& x) { return x.flatten(0, -2).sum(0); };
  const at::Tensor z = standardized(norm);
  const at::Tensor dz = d.out * norm.gain();
  const at::Tensor across = dz - z * row_means(dz * z);
  if (d.bias.defined()) {
    across.sub_(row_means(dz));
    d.bias.add_(over_rows(d.out.to(at::kFloat)));
  }
  d.gain.add_(over_rows(d.out * z));
  if (!d.accumulate) d.input.zero_();
  d.input.addcmul_(across, norm.statistics.narrow(-1, 1, 1));
  if (d.input_w.defined()) d.input_w.copy_(d.input);
}

void TorchKernels::prepare_heads(const HeadSteps& steps, const at::Tensor& qkv) {
  const HeadViews heads = steps.shape.views_of(qkv);
  for (size_t i = 0; i < steps.norms.size(); ++i) {
    steps.norms[i].input.copy_(heads[i]);
    norm(steps.norms[i], {}, heads[i]);
  }
  if (steps.cos_sin.defined()) rotate(qkv, steps.shape, steps.cos_sin, /*backward=*/false);
}

void TorchKernels::prepare_heads_backward(const HeadSteps& steps, const HeadViews& d_prepared,
                                          const at::Tensor& d_qkv,
                                          std::span<const at::Tensor> d_gains) {
  const HeadViews d_heads = steps.shape.views_of(d_qkv);
  for (size_t i = 0; i < d_heads.size(); ++i) {
    if (d_heads[i].data_ptr() != d_prepared[i].data_ptr()) d_heads[i].copy_(d_prepared[i]);
  }
  if (steps.cos_sin.defined()) rotate(d_qkv, steps.shape, steps.cos_sin, /*backward=*/true);
  for (size_t i = 0; i < steps.norms.size(); ++i) {
    norm_backward(steps.norms[i], {.out = d_heads[i], .input = d_heads[i], .gain = d_gains[i]});
  }
}

void TorchKernels::rotate(const at::Tensor& qkv, const HeadShape& shape, const at::Tensor& cos_sin,
                          bool backward) {
  const at::Tensor heads = qkv.narrow(1, 0, shape.query_width() + shape.key_width())
                               .unflatten(1, {shape.heads + shape.kv_heads, shape.head_dim})
                               .narrow(2, 0, cos_sin.size(1));
  const auto halves = heads.chunk(2, 2);
  const auto angles = cos_sin.unsqueeze(1).chunk(2, 2);
  const at::Tensor& cos = angles[0];
  const at::Tensor sin = backward ? -angles[1] : angles[1];
  heads.copy_(at::cat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, 2));
}

void TorchKernels::attend(Attention& attention) {
  const HeadShape& shape = attention.shape;
  const int64_t rows = attention.qkv.size(0);
  if (!attention.output.defined()) {
    attention.output = attention.qkv.new_empty({rows, shape.query_width()});
  }
  if (rows == 0) return;
  const at::AutoGradMode with_autograd(true);
  // A copy: the workspace is one tensor, and autograd would take any write to it for one to this.
  const at::Tensor qkv = attention.qkv.clone().requires_grad_();
  const auto heads = [&](int64_t first, int64_t count) {
    const at::Tensor own =
        qkv.narrow(1, first, count * shape.head_dim).unflatten(1, {count, shape.head_dim});
    // Zeros at the end of a head change no score.
    return at::constant_pad_nd(own.repeat_interleave(shape.heads / count, 1),
                               {0, -shape.head_dim & 7})
        .to(attention.working)
        .contiguous();
  };
  const at::Tensor output =
      fused_attention(attention, heads(0, shape.heads), heads(shape.query_width(), shape.kv_heads),
                      heads(shape.query_width() + shape.key_width(), shape.kv_heads))
          .narrow(2, 0, shape.head_dim)
          .flatten(1);
  attention.output.copy_(output.detach());
  attention.kept = {qkv, output};
  tally_attention(attention, 2);
}

void TorchKernels::tally_attention(const Attention& attention, int products) {
  int64_t pairs = 0;
  for (const Branch& branch : attention.branches) {
    for (int64_t keys = branch.position + 1; keys <= branch.path_length(); ++keys)
      pairs += std::min(keys, attention.window);
  }
  tally(FlopCount(pairs) * attention.shape.query_width() * products);
}

at::Tensor TorchKernels::fused_attention(const Attention& spec, const at::Tensor& q,
                                         const at::Tensor& k, const at::Tensor& v) {
  return attend_by_branch({q, k, v}, spec.branches, spec.window, spec.scale);
}

HeadViews TorchKernels::attend_backward(const Attention& attention, const at::Tensor& d_output,
                                        const at::Tensor& d_qkv) {
  if (attention.qkv.size(0) > 0) {
    const at::Tensor& qkv = attention.kept.at(0);
    attention.kept.at(1).backward(d_output.to(attention.working));
    d_qkv.copy_(std::exchange(qkv.mutable_grad(), {}));
    tally_attention(attention, 5);
  }
  return attention.shape.views_of(d_qkv);
}

void TorchKernels::activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) {
  const auto gate_up = input.split(out_w.size(1), 1);
  const at::Tensor gate = activated(kind, gate_up[0]);
  out_w.copy_(gate_up.size() == 2 ? gate * gate_up[1] : gate);
}

void TorchKernels::activate_backward(Activation kind, const at::Tensor& input,
                                     const at::Tensor& d_out, const at::Tensor& d_input_w) {
  const auto gate_up = input.split(d_out.size(1), 1);
  const auto d_gate_up = d_input_w.split(d_out.size(1), 1);
  const bool gated = gate_up.size() == 2;
  const at::Tensor d_activated = gated ? d_out * gate_up[1] : d_out;
  d_gate_up[0].copy_(kind == Activation::silu ? at::silu_backward(d_activated, gate_up[0])
                                              : at::gelu_backward(d_activated, gate_up[0], "tanh"));
  if (gated) d_gate_up[1].copy_(d_out * activated(kind, gate_up[0]));
}

void TorchKernels::loss(const ObjectiveSpec& objective, const at::Tensor& logits,
                        const Targets& targets, const at::Tensor& losses,
                        const at::Tensor& d_logits_w) {
  const double smoothing = objective.label_smoothing;
  const at::Tensor columns = targets.ids.unsqueeze(1);
  const at::Tensor log_probabilities = logits.log_softmax(1);
  const at::Tensor of_targets = log_probabilities.gather(1, columns);
  at::Tensor loss = -of_targets;
  if (smoothing > 0) loss = loss.lerp(-row_means(log_probabilities), smoothing);

  const at::Tensor& gradient = log_probabilities.exp_();  // in place: it begins as the softmax
  at::Tensor at_targets = of_targets.expm1() + smoothing;
  if (objective.z_loss > 0) {
    const at::Tensor log_sums = logits.gather(1, columns) - of_targets;
    const at::Tensor slope = 2 * objective.z_loss * log_sums;
    loss = loss + objective.z_loss * log_sums.square();
    at_targets = at_targets + slope * of_targets.exp();
    gradient.mul_(1 + slope);
  }
  gradient.scatter_(1, columns, at_targets);
  if (smoothing > 0) gradient.sub_(smoothing / static_cast<double>(logits.size(1)));
  at::Tensor weights = targets.weights.unsqueeze(1);
  if (objective.takes_rollouts()) {
    at::Tensor slopes;
    std::tie(loss, slopes) = surrogates(loss, targets.rollouts, ratio_bounds(objective));
    weights = weights * slopes;
  }
  losses.copy_(loss.squeeze(1));
  d_logits_w.copy_(gradient.mul_(weights));
}

}  // namespace twinstep::optimized

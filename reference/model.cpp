#include "reference/model.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <numbers>

namespace twinstep::reference {
namespace {

// The dtype in which to multiply x. Where the processor has no 16-bit products, LibTorch's are up
// to 80 times slower than its fp32 ones. Widening the operands gives the same fp32 sums.
at::ScalarType product_dtype(const at::Tensor& x) {
  const bool slow = (x.dtype() == at::kBFloat16 && !__builtin_cpu_supports("avx512bf16")) ||
                    x.dtype() == at::kHalf;
  return x.is_cpu() && slow ? at::kFloat : x.scalar_type();
}

}  // namespace

Model::Model(const ModelSpec& spec, const TensorMap& weights, Arithmetic arithmetic)
    : spec_(spec),
      arithmetic_(std::move(arithmetic)),
      wide_(arithmetic_.dtype == at::kDouble ? at::kDouble : at::kFloat) {
  for (const auto& [name, shape, role] : parameters_of(spec)) {
    // Embedding tables stay wide, as under autocast, so that their gradient is summed wide.
    const auto dtype = role == ParameterRole::embedding ? wide_ : arithmetic_.dtype;
    weights_[name] = weights.at(name).to(arithmetic_.device, dtype).detach().requires_grad_();
  }
}

at::Tensor Model::logits(const at::Tensor& ids) {
  work_ = {};
  return (spec_.family == Family::llama ? llama(ids) : gpt2(ids)).to(wide_);
}

at::Tensor Model::llama(const at::Tensor& ids) {
  at::Tensor x = embed("model.embed_tokens.weight", ids);  // [n, hidden]
  for (int64_t i = 0; i < spec_.layers; ++i) {
    const std::string layer = "model.layers." + std::to_string(i);
    at::Tensor h = norm(layer + ".input_layernorm", x);
    const at::Tensor q = rotate(split_heads(linear(layer + ".self_attn.q_proj", h)));
    const at::Tensor k = rotate(split_heads(linear(layer + ".self_attn.k_proj", h)));
    const at::Tensor v = split_heads(linear(layer + ".self_attn.v_proj", h));
    x = x + linear(layer + ".self_attn.o_proj", attend(q, k, v));

    h = norm(layer + ".post_attention_layernorm", x);
    h = at::silu(linear(layer + ".mlp.gate_proj", h)) * linear(layer + ".mlp.up_proj", h);
    x = x + linear(layer + ".mlp.down_proj", h);
  }
  return head("model.embed_tokens.weight", norm("model.norm", x));
}

at::Tensor Model::gpt2(const at::Tensor& ids) {
  const at::Tensor positions = at::arange(ids.size(0), ids.options());
  at::Tensor x = embed("transformer.wte.weight", ids) + embed("transformer.wpe.weight", positions);
  for (int64_t i = 0; i < spec_.layers; ++i) {
    const std::string layer = "transformer.h." + std::to_string(i);
    const auto qkv = linear(layer + ".attn.c_attn", norm(layer + ".ln_1", x)).chunk(3, -1);
    at::Tensor h = attend(split_heads(qkv[0]), split_heads(qkv[1]), split_heads(qkv[2]));
    x = x + linear(layer + ".attn.c_proj", h);

    h = at::gelu(linear(layer + ".mlp.c_fc", norm(layer + ".ln_2", x)), "tanh");
    x = x + linear(layer + ".mlp.c_proj", h);
  }
  return head("transformer.wte.weight", norm("transformer.ln_f", x));
}

at::Tensor Model::product(const at::Tensor& a, const at::Tensor& b) const {
  const at::ScalarType dtype = product_dtype(a);
  const auto& round = arithmetic_.round_operand;
  if (!round) return a.to(dtype).matmul(b.to(dtype)).to(a.dtype());
  const auto rounded = [&](const at::Tensor& x) { return x + (round(x.detach()) - x.detach()); };
  at::Tensor result = rounded(a).matmul(rounded(b));
  result.register_hook(round);
  return result;
}

at::Tensor Model::embed(const std::string& name, const at::Tensor& ids) {
  at::Tensor rows = at::embedding(weights_.at(name), ids).to(arithmetic_.dtype);
  observe(name, ids, rows);
  if (!spec_.padding_token) return rows;
  return at::where((ids == *spec_.padding_token).unsqueeze(1), rows.detach(), rows);
}

// [n, in] -> [n, out]
at::Tensor Model::linear(const std::string& module, const at::Tensor& x) {
  const at::Tensor& weight = weights_.at(module + ".weight");
  const at::Tensor y = product(x, spec_.family == Family::gpt2 ? weight : weight.t());
  work_.blocks += FlopCount(x.size(0)) * x.size(1) * y.size(1);
  const auto bias = weights_.find(module + ".bias");
  return bias == weights_.end() ? y : y + bias->second;
}

at::Tensor Model::norm(const std::string& module, const at::Tensor& x) {
  const at::Tensor wide = x.to(wide_);
  const at::Tensor gain = for_each_token(module + ".weight", x.size(0));
  if (spec_.family == Family::llama) {
    const at::Tensor mean_square = wide.square().mean(-1, /*keepdim=*/true);
    return gain * (wide * (mean_square + spec_.norm_eps).rsqrt()).to(x.dtype());
  }
  const bool narrow = arithmetic_.fused && x.dtype() == at::kBFloat16;
  const at::Tensor standardized =
      at::layer_norm(narrow ? x : wide, {x.size(1)}, {}, {}, spec_.norm_eps).to(wide_);
  return (standardized * gain + for_each_token(module + ".bias", x.size(0))).to(x.dtype());
}

// [heads, n, d]: at position p, elements i and i + d/2 turn together by p / theta^(2i/d).
at::Tensor Model::rotate(const at::Tensor& x) const {
  const auto options = x.options().dtype(wide_);
  const at::Tensor exponents = at::arange(0, spec_.head_dim, 2, options) / spec_.head_dim;
  at::Tensor frequencies = at::pow(spec_.rope_theta, exponents).reciprocal();
  if (const auto& scaling = spec_.rope_scaling) {
    const at::Tensor turns = frequencies * scaling->original_positions / (2 * std::numbers::pi);
    const at::Tensor kept =
        ((turns - scaling->low_turns) / (scaling->high_turns - scaling->low_turns)).clamp(0, 1);
    frequencies = frequencies * (kept + (1 - kept) / scaling->factor);
  }
  const at::Tensor angles = at::arange(x.size(1), options).outer(frequencies);  // [n, d/2]
  const at::Tensor cos = angles.cos().to(x.dtype());
  const at::Tensor sin = angles.sin().to(x.dtype());
  const auto halves = x.chunk(2, -1);
  return at::cat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, -1);
}

// q [heads, n, d], k and v [kv_heads, n, d] -> [n, heads * d]
at::Tensor Model::attend(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  const int64_t n = q.size(1);
  const at::Tensor keys = k.repeat_interleave(q.size(0) / k.size(0), 0);
  const at::Tensor values = v.repeat_interleave(q.size(0) / v.size(0), 0);
  const int64_t window = std::min(spec_.sliding_window.value_or(n), n);
  const at::Tensor visible = at::ones({n, n}, q.options().dtype(at::kBool)).tril().triu(1 - window);
  const auto pairs = visible.count_nonzero().item<int64_t>();
  work_.blocks += FlopCount(pairs) * q.size(0) * (keys.size(2) + values.size(2));

  at::Tensor mixed;  // [heads, n, d]
  if (arithmetic_.fused) {
    const auto mask = window < n ? std::optional(visible) : std::nullopt;
    mixed = at::scaled_dot_product_attention(q.unsqueeze(0), keys.unsqueeze(0), values.unsqueeze(0),
                                             mask, /*dropout_p=*/0, /*is_causal=*/!mask)[0];
  } else {
    const at::Tensor scores = product(q, keys.transpose(1, 2)) / std::sqrt(q.size(2));
    const at::Tensor attention = scores.masked_fill(~visible, -INFINITY).softmax(-1, wide_);
    mixed = product(attention.to(q.dtype()), values);
  }
  return mixed.transpose(0, 1).flatten(1);
}

at::Tensor Model::head(const std::string& embedding, const at::Tensor& x) {
  const at::Tensor& weight = weights_.at(spec_.tied_head ? embedding : "lm_head.weight");
  work_.head_per_row = weight.numel();
  return product(x, weight.to(x.dtype()).t());
}

// [n, heads * d] -> [heads, n, d]
at::Tensor Model::split_heads(const at::Tensor& x) const {
  return x.unflatten(1, {-1, spec_.head_dim}).transpose(0, 1);
}

// A vector parameter as [tokens, size].
at::Tensor Model::for_each_token(const std::string& name, int64_t tokens) {
  at::Tensor repeated = weights_.at(name).expand({tokens, -1});
  observe(name, at::zeros({tokens}, at::kLong), repeated);
  return repeated;
}

void Model::observe(const std::string& name, const at::Tensor& rows, const at::Tensor& values) {
  if (!arithmetic_.observe_terms) return;
  values.register_hook([this, name, rows](const at::Tensor& terms) {
    arithmetic_.observe_terms(name, rows, terms);
  });
}

}  // namespace twinstep::reference

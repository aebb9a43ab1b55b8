#include "reference/model.h"

#include "reference/pieces.h"
#include "reference/products.h"
#include "reference/rotary.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <cmath>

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
      names_(spec.names),
      arithmetic_(std::move(arithmetic)),
      wide_(arithmetic_.dtype == at::kDouble ? at::kDouble : at::kFloat) {
  for (const auto& [name, shape, role, idle] : parameters_of(spec)) {
    if (!weights.contains(name)) continue;
    // Embedding tables stay wide, as under autocast, so that their gradient is summed wide.
    const auto dtype = role == ParameterRole::embedding ? wide_ : arithmetic_.dtype;
    weights_[name] = weights.at(name).to(arithmetic_.device, dtype).detach().requires_grad_();
  }
}

at::Tensor Model::logits(const at::Tensor& ids, const at::Tensor& rows) {
  work_ = {};
  at::Tensor x = embed(ids);  // [n, hidden]
  for (size_t i = 0; i < spec_.layers.size(); ++i) x = block(i, x);
  x = norm(names_.final_norm, x);
  return head(rows.defined() ? x.index_select(0, rows) : x).to(wide_);
}

at::Tensor Model::block(size_t index, const at::Tensor& input) {
  const LayerSpec& spec = spec_.layers[index];
  const std::string layer = names_.layer(index);
  at::Tensor h = attention(index, norm(layer + names_.attention_norm, input));
  const at::Tensor x = input + (spec.post_norms ? norm(layer + names_.attention_post_norm, h) : h);

  h = mlp(layer, spec.mlp, norm(layer + names_.mlp_norm, x));
  return x + (spec.post_norms ? norm(layer + names_.mlp_post_norm, h) : h);
}

at::Tensor Model::embed(const at::Tensor& ids) {
  at::Tensor x = look_up(names_.token_embedding, ids);
  if (spec_.padding_token) x = at::where((ids == *spec_.padding_token).unsqueeze(1), x.detach(), x);
  // As a tensor, so that a 16-bit model rounds the scale too, as transformers does.
  if (spec_.embedding_scale != 1) x = x * at::scalar_tensor(spec_.embedding_scale, x.options());
  if (!spec_.learned_positions) return x;
  return x + look_up(names_.position_embedding, at::arange(ids.size(0), ids.options()));
}

at::Tensor Model::attention(size_t index, const at::Tensor& x) {
  const AttentionSpec& spec = spec_.layers[index].attention;
  const std::string layer = names_.layer(index);
  const int64_t keys = spec.kv_heads * spec.head_dim;
  const auto qkv = project(layer, names_.qkv, {spec.heads * spec.head_dim, keys, keys}, x);
  return linear(layer + names_.attention_out, mix(index, qkv));
}

at::Tensor Model::mix(size_t index, const std::vector<at::Tensor>& qkv) {
  const AttentionSpec& spec = spec_.layers[index].attention;
  const std::string layer = names_.layer(index);
  const auto split_heads = [&](const at::Tensor& all) {  // [n, heads * d] -> [heads, n, d]
    return all.unflatten(1, {-1, spec.head_dim}).transpose(0, 1);
  };
  at::Tensor q = split_heads(qkv[0]);
  at::Tensor k = split_heads(qkv[1]);
  if (spec.qk_norm) {
    q = norm(layer + names_.q_norm, q);
    k = norm(layer + names_.k_norm, k);
  }
  if (spec.rope) {
    q = rotate(*spec.rope, q, wide_);
    k = rotate(*spec.rope, k, wide_);
  }
  return attend(spec, q, k, split_heads(qkv[2]));
}

at::Tensor Model::mlp(const std::string& layer, const MlpSpec& spec, const at::Tensor& x) {
  const auto in = project(layer, names_.mlp_in, std::vector(spec.gated ? 2 : 1, spec.size), x);
  return linear(layer + names_.mlp_out, activate(spec, in));
}

at::Tensor Model::activate(const MlpSpec& spec, const std::vector<at::Tensor>& in) {
  const at::Tensor activated =
      spec.activation == Activation::silu ? at::silu(in[0]) : at::gelu(in[0], "tanh");
  return spec.gated ? activated * in[1] : activated;
}

at::Tensor Model::head(const at::Tensor& x) {
  const at::Tensor& weight =
      weights_.at((spec_.tied_head ? names_.token_embedding : names_.head) + ".weight");
  work_.head_per_row = weight.numel();
  return product(x, weight.to(x.dtype()).t());
}

at::Tensor Model::product(const at::Tensor& a, const at::Tensor& b) const {
  const at::ScalarType dtype = product_dtype(a);
  const auto& round = arithmetic_.round_operand;
  if (!round) return matrix_product(a.to(dtype), b.to(dtype)).to(a.dtype());
  const auto rounded = [&](const at::Tensor& x) { return x + (round(x.detach()) - x.detach()); };
  at::Tensor result = matrix_product(rounded(a), rounded(b));
  if (result.requires_grad()) result.register_hook(round);
  return result;
}

at::Tensor Model::look_up(const std::string& module, const at::Tensor& ids) {
  const std::string name = module + ".weight";
  at::Tensor rows = at::embedding(weights_.at(name), ids).to(arithmetic_.dtype);
  observe(name, ids, rows);
  return rows;
}

// [n, in] -> [n, out]
at::Tensor Model::linear(const std::string& module, const at::Tensor& x) {
  const at::Tensor& weight = weights_.at(module + ".weight");
  const at::Tensor y = product(x, names_.inputs_first ? weight : weight.t());
  work_.blocks += FlopCount(x.size(0)) * x.size(1) * y.size(1);
  const auto bias = weights_.find(module + ".bias");
  return bias == weights_.end() ? y : y + bias->second;
}

// A projection of x for each width: by a module each, or cut from the output of one.
std::vector<at::Tensor> Model::project(const std::string& layer,
                                       const std::vector<std::string>& modules,
                                       const std::vector<int64_t>& widths, const at::Tensor& x) {
  if (modules.size() < widths.size()) return linear(layer + modules[0], x).split(widths, -1);
  std::vector<at::Tensor> projections;
  projections.reserve(modules.size());
  for (const std::string& module : modules) projections.push_back(linear(layer + module, x));
  return projections;
}

// Over the last dimension.
at::Tensor Model::norm(const std::string& module, const at::Tensor& x) {
  const auto [centred, eps, gain_offset] = spec_.norm;
  const at::Tensor wide = x.to(wide_);
  if (!centred) {
    const at::Tensor& weight = weights_.at(module + ".weight");
    const at::Tensor scaled = wide * (wide.square().mean(-1, /*keepdim=*/true) + eps).rsqrt();
    if (gain_offset == 0) return weight * scaled.to(x.dtype());
    return ((weight.to(wide_) + gain_offset) * scaled).to(x.dtype());
  }
  const bool narrow = arithmetic_.fused && x.dtype() == at::kBFloat16;
  const at::Tensor standardized =
      at::layer_norm(narrow ? x : wide, {x.size(1)}, {}, {}, eps).to(wide_);
  const at::Tensor gain = for_each_token(module + ".weight", x.size(0));
  return (standardized * gain + for_each_token(module + ".bias", x.size(0))).to(x.dtype());
}

// q [heads, n, d], k and v [kv_heads, n, d] -> [n, heads * d]
at::Tensor Model::attend(const AttentionSpec& spec, const at::Tensor& q, const at::Tensor& k,
                         const at::Tensor& v) {
  const int64_t n = q.size(1);
  const at::Tensor keys = k.repeat_interleave(q.size(0) / k.size(0), 0);
  const at::Tensor values = v.repeat_interleave(q.size(0) / v.size(0), 0);
  const int64_t window = std::min(spec.window.value_or(n), n);
  const int64_t pairs = window * n - window * (window - 1) / 2;
  work_.blocks += FlopCount(pairs) * q.size(0) * (keys.size(2) + values.size(2));

  const int64_t at_once = std::max<int64_t>(arithmetic_.most_scores / (q.size(0) * n), 1);
  if (at_once >= n) return attend_from(spec, q, keys, values).transpose(0, 1).flatten(1);
  return by_pieces({q, keys, values}, at_once, window,
                   [this, &spec](const auto& piece) {
                     return attend_from(spec, piece[0], piece[1], piece[2]);
                   })
      .transpose(0, 1)
      .flatten(1);
}

// q [heads, m, d] are the last m of the n tokens of keys and values [heads, n, d] -> [heads, m, d]
at::Tensor Model::attend_from(const AttentionSpec& spec, const at::Tensor& q,
                              const at::Tensor& keys, const at::Tensor& values) const {
  const int64_t m = q.size(1);
  const int64_t n = keys.size(1);
  const int64_t window = std::min(spec.window.value_or(n), n);
  const at::Tensor visible =
      at::ones({m, n}, q.options().dtype(at::kBool)).tril(n - m).triu(n - m + 1 - window);
  if (arithmetic_.fused) {
    const auto mask = window < n || m < n ? std::optional(visible) : std::nullopt;
    return at::scaled_dot_product_attention(q.unsqueeze(0), keys.unsqueeze(0), values.unsqueeze(0),
                                            mask, /*dropout_p=*/0, /*is_causal=*/!mask,
                                            spec.score_scale())[0];
  }
  const at::Tensor scores = product(q, keys.transpose(1, 2)) * spec.score_scale();
  const at::Tensor shares = scores.masked_fill(~visible, -INFINITY).softmax(-1, wide_);
  return product(shares.to(q.dtype()), values);
}

// A vector parameter as [tokens, size].
at::Tensor Model::for_each_token(const std::string& name, int64_t tokens) {
  at::Tensor repeated = weights_.at(name).expand({tokens, -1});
  observe(name, at::zeros({tokens}, at::kLong), repeated);
  return repeated;
}

void Model::observe(const std::string& name, const at::Tensor& rows, const at::Tensor& values) {
  if (!arithmetic_.observe_terms || !at::GradMode::is_enabled()) return;
  values.register_hook([this, name, rows](const at::Tensor& terms) {
    arithmetic_.observe_terms(name, rows, terms);
  });
}

}  // namespace twinstep::reference

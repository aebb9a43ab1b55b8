#include "harness/spec/model_spec.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace twinstep {
namespace {

using Role = ParameterRole;

/// Collects the tensors of modules whose names begin alike.
class ParameterList {
 public:
  ParameterList(const ModelSpec& model, std::string prefix)
      : model_(model), names_(model.names), prefix_(std::move(prefix)) {}

  void add(const std::string& name, std::vector<int64_t> shape, Role role) {
    all_.push_back({prefix_ + name, std::move(shape), role});
  }

  void add_norm(const std::string& module, int64_t size) {
    add(module + ".weight", {size}, Role::gain);
    if (model_.norm.centred) add(module + ".bias", {size}, Role::bias);
  }

  void add_layer(const LayerSpec& layer) {
    const int64_t hidden = model_.hidden_size;
    if (names_.norms_first) add_norm(names_.attention_norm, hidden);
    add_attention(layer.attention);
    if (names_.norms_first) add_norm(names_.mlp_norm, hidden);
    add_mlp(layer.mlp);
    if (!names_.norms_first) {
      add_norm(names_.attention_norm, hidden);
      add_norm(names_.mlp_norm, hidden);
    }
    if (layer.post_norms) {
      add_norm(names_.attention_post_norm, hidden);
      add_norm(names_.mlp_post_norm, hidden);
    }
  }

  std::vector<Parameter> take() { return std::move(all_); }

 private:
  void add_linear(const std::string& module, int64_t in, int64_t out, bool bias) {
    add(module + ".weight", names_.inputs_first ? std::vector{in, out} : std::vector{out, in},
        Role::matrix);
    if (bias) add(module + ".bias", {out}, Role::bias);
  }

  // Projections of the residual stream: a module for each, or one for all.
  void add_projections(const std::vector<std::string>& modules, std::vector<int64_t> widths,
                       bool bias) {
    if (modules.size() == 1) widths = {std::reduce(widths.begin(), widths.end())};
    for (size_t i = 0; i < modules.size(); ++i) {
      add_linear(modules[i], model_.hidden_size, widths.at(i), bias);
    }
  }

  void add_attention(const AttentionSpec& attention) {
    const int64_t keys = attention.kv_heads * attention.head_dim;
    if (attention.latent) {
      add_latent_projections(attention, *attention.latent);
    } else {
      add_projections(names_.qkv, {attention.heads * attention.head_dim, keys, keys},
                      attention.qkv_bias);
    }
    add_linear(names_.attention_out, attention.heads * attention.value_dim(), model_.hidden_size,
               attention.out_bias);
    if (attention.qk_norm) {
      add_norm(names_.q_norm, attention.head_dim);
      add_norm(names_.k_norm, attention.head_dim);
    }
    if (attention.sinks) add("self_attn.sinks", {attention.heads}, Role::bias);
  }

  void add_latent_projections(const AttentionSpec& attention, const LatentSpec& latent) {
    const int64_t hidden = model_.hidden_size;
    const int64_t queries = attention.heads * attention.head_dim;
    if (latent.query_rank) {
      add_linear("self_attn.q_a_proj", hidden, *latent.query_rank, attention.qkv_bias);
      add_norm("self_attn.q_a_layernorm", *latent.query_rank);
      add_linear("self_attn.q_b_proj", *latent.query_rank, queries, /*bias=*/false);
    } else {
      add_linear("self_attn.q_proj", hidden, queries, /*bias=*/false);
    }
    add_linear("self_attn.kv_a_proj_with_mqa", hidden, latent.key_value_rank + latent.rotary_dim,
               attention.qkv_bias);
    add_norm("self_attn.kv_a_layernorm", latent.key_value_rank);
    add_linear("self_attn.kv_b_proj", latent.key_value_rank,
               attention.heads * (attention.head_dim - latent.rotary_dim + latent.value_dim),
               /*bias=*/false);
  }

  void add_mlp(const MlpSpec& mlp) {
    if (mlp.experts) {
      add_experts(mlp, *mlp.experts);
      return;
    }
    add_projections(names_.mlp_in, std::vector(mlp.gated ? 2 : 1, mlp.size), mlp.bias);
    add_linear(names_.mlp_out, mlp.size, model_.hidden_size, mlp.bias);
  }

  // Families name these differently. No checkpoint is read by them, so one naming serves all.
  void add_experts(const MlpSpec& mlp, const ExpertsSpec& experts) {
    const int64_t hidden = model_.hidden_size;
    add_linear("mlp.router", hidden, experts.count, mlp.bias);
    const size_t first = all_.size();
    add_linear("mlp.experts.gate_up_proj", hidden, 2 * mlp.size, mlp.bias);
    add_linear("mlp.experts.down_proj", mlp.size, hidden, mlp.bias);
    for (size_t i = first; i < all_.size(); ++i) {
      all_[i].idle = all_[i].size() * (experts.count - experts.chosen);
      all_[i].shape.insert(all_[i].shape.begin(), experts.count + experts.shared);
    }
  }

  const ModelSpec& model_;
  const ModuleNames& names_;
  std::string prefix_;
  std::vector<Parameter> all_;
};

int64_t sum_over_parameters(const ModelSpec& model, int64_t (Parameter::*size)() const) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_of(model)) count += (parameter.*size)();
  return count;
}

}  // namespace

int64_t Parameter::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::vector<std::vector<Parameter>> parameter_groups(const ModelSpec& model) {
  const ModuleNames& names = model.names;
  const int64_t hidden = model.hidden_size;
  ParameterList input(model, "");
  input.add(names.token_embedding + ".weight", {model.vocab_size, hidden}, Role::embedding);
  if (model.learned_positions) {
    input.add(names.position_embedding + ".weight", {model.max_positions, hidden}, Role::embedding);
  }
  std::vector<std::vector<Parameter>> groups{input.take()};

  for (size_t i = 0; i < model.layers.size(); ++i) {
    ParameterList layer(model, names.layer(i));
    layer.add_layer(model.layers[i]);
    groups.push_back(layer.take());
  }

  ParameterList output(model, "");
  output.add_norm(names.final_norm, hidden);
  if (!model.tied_head) output.add(names.head + ".weight", {model.vocab_size, hidden}, Role::head);
  groups.push_back(output.take());
  return groups;
}

std::vector<Parameter> parameters_of(const ModelSpec& model) {
  std::vector<Parameter> all;
  for (std::vector<Parameter>& group : parameter_groups(model)) {
    std::ranges::move(group, std::back_inserter(all));
  }
  return all;
}

int64_t parameter_count(const ModelSpec& model) {
  return sum_over_parameters(model, &Parameter::size);
}

int64_t active_parameter_count(const ModelSpec& model) {
  return sum_over_parameters(model, &Parameter::active_size);
}

}  // namespace twinstep

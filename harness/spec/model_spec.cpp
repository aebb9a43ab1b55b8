#include "harness/spec/model_spec.h"

#include <functional>
#include <numeric>

namespace twinstep {
namespace {

using enum ParameterRole;

std::vector<Parameter> llama_body(const ModelSpec& model) {
  const int64_t hidden = model.hidden_size;
  const int64_t queries = model.heads * model.head_dim;
  const int64_t keys = model.kv_heads * model.head_dim;
  const bool qkv_bias = model.attention_bias || model.kind == LlamaKind::qwen2;
  std::vector<Parameter> all{{"model.embed_tokens.weight", {model.vocab_size, hidden}, embedding}};
  const auto linear = [&](const std::string& name, int64_t in, int64_t out, bool has_bias) {
    all.push_back({name + ".weight", {out, in}, matrix});
    if (has_bias) all.push_back({name + ".bias", {out}, bias});
  };
  for (int64_t i = 0; i < model.layers; ++i) {
    const std::string layer = "model.layers." + std::to_string(i);
    linear(layer + ".self_attn.q_proj", hidden, queries, qkv_bias);
    linear(layer + ".self_attn.k_proj", hidden, keys, qkv_bias);
    linear(layer + ".self_attn.v_proj", hidden, keys, qkv_bias);
    linear(layer + ".self_attn.o_proj", queries, hidden, model.attention_bias);
    linear(layer + ".mlp.gate_proj", hidden, model.intermediate_size, model.mlp_bias);
    linear(layer + ".mlp.up_proj", hidden, model.intermediate_size, model.mlp_bias);
    linear(layer + ".mlp.down_proj", model.intermediate_size, hidden, model.mlp_bias);
    all.push_back({layer + ".input_layernorm.weight", {hidden}, gain});
    all.push_back({layer + ".post_attention_layernorm.weight", {hidden}, gain});
  }
  all.push_back({"model.norm.weight", {hidden}, gain});
  return all;
}

std::vector<Parameter> gpt2_body(const ModelSpec& model) {
  const int64_t hidden = model.hidden_size;
  std::vector<Parameter> all{{"transformer.wte.weight", {model.vocab_size, hidden}, embedding},
                             {"transformer.wpe.weight", {model.max_positions, hidden}, embedding}};
  const auto linear = [&](const std::string& name, int64_t in, int64_t out) {
    all.push_back({name + ".weight", {in, out}, matrix});
    all.push_back({name + ".bias", {out}, bias});
  };
  const auto norm = [&](const std::string& name) {
    all.push_back({name + ".weight", {hidden}, gain});
    all.push_back({name + ".bias", {hidden}, bias});
  };
  for (int64_t i = 0; i < model.layers; ++i) {
    const std::string layer = "transformer.h." + std::to_string(i);
    norm(layer + ".ln_1");
    linear(layer + ".attn.c_attn", hidden, 3 * hidden);
    linear(layer + ".attn.c_proj", hidden, hidden);
    norm(layer + ".ln_2");
    linear(layer + ".mlp.c_fc", hidden, model.intermediate_size);
    linear(layer + ".mlp.c_proj", model.intermediate_size, hidden);
  }
  norm("transformer.ln_f");
  return all;
}

}  // namespace

int64_t Parameter::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::vector<Parameter> parameters_of(const ModelSpec& model) {
  auto all = model.family == Family::llama ? llama_body(model) : gpt2_body(model);
  if (!model.tied_head) {
    all.push_back({"lm_head.weight", {model.vocab_size, model.hidden_size}, head});
  }
  return all;
}

int64_t parameter_count(const ModelSpec& model) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_of(model)) count += parameter.size();
  return count;
}

}  // namespace twinstep

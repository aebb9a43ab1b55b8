#include "harness/spec/families/decoder.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

std::optional<int64_t> read_padding_token(Config& config, int64_t vocab_size,
                                          std::optional<int64_t> fallback) {
  constexpr const char* kKey = "pad_token_id";
  std::optional<int64_t> token = config.settings.integer(kKey, -vocab_size, vocab_size - 1);
  if (!config.settings.json().contains(kKey) && fallback < vocab_size) token = fallback;
  if (token) {
    token = config.resolved[kKey] = (*token + vocab_size) % vocab_size;
  } else if (fallback) {
    config.resolved[kKey] = nullptr;
  }
  return token;
}

AttentionSpec read_heads(Config& config, const DecoderDefaults& defaults) {
  Settings& settings = config.settings;
  AttentionSpec attention{.heads = config.size("num_attention_heads", defaults.heads)};
  const bool null_or_set = settings.json().contains("num_key_value_heads");
  attention.kv_heads =
      config.size("num_key_value_heads",
                  null_or_set ? attention.heads : defaults.kv_heads.value_or(attention.heads));
  if (attention.heads % attention.kv_heads != 0) {
    settings.expect("num_key_value_heads",
                    fmt::format("a divisor of num_attention_heads, which is {}", attention.heads));
  }
  const bool derived = settings.raw("head_dim").is_null() && !defaults.head_dim;
  attention.head_dim =
      config.size("head_dim",
                  derived ? head_dim_of(config, "hidden_size", "num_attention_heads")
                          : defaults.head_dim.value_or(0),
                  kMaxWidth / attention.heads);
  return attention;
}

}  // namespace

ModelSpec read_decoder(Config& config, const DecoderDefaults& defaults) {
  ModelSpec model;
  model.vocab_size = config.size("vocab_size", defaults.vocab_size, kMaxTableRows);
  model.hidden_size = config.size("hidden_size", defaults.hidden_size);
  const LayerSpec layer{
      .attention = read_heads(config, defaults),
      .mlp = {.size = config.size("intermediate_size", defaults.intermediate_size)}};
  model.layers.assign(config.size("num_hidden_layers", defaults.layers, kMaxLayers), layer);
  model.max_positions =
      config.size("max_position_embeddings", defaults.max_positions, kMaxTableRows);
  model.tied_head = config.flag("tie_word_embeddings", defaults.tied_head);
  model.norm.eps = config.positive("rms_norm_eps", defaults.norm_eps);
  model.padding_token = read_padding_token(config, model.vocab_size, defaults.padding_token);
  model.initializer_range = model.output_initializer_range = config.resolved["initializer_range"];
  config.turn_dropout_off({"attention_dropout"});
  return model;
}

ModelSpec read_llama_like(Config& config, const DecoderDefaults& defaults) {
  ModelSpec model = read_decoder(config, defaults);
  config.require("hidden_act", {"silu", "swish"});
  const RopeSpec rope =
      read_rope(config, {.default_theta = defaults.rope_theta, .tables = usual_rope_tables(config)},
                model.layers[0].attention.head_dim, model.max_positions);
  for (LayerSpec& layer : model.layers) layer.attention.rope = rope;
  return model;
}

int64_t head_dim_of(const Config& config, const std::string& hidden_key,
                    const std::string& heads_key) {
  const int64_t hidden = config.resolved.at(hidden_key);
  const int64_t heads = config.resolved.at(heads_key);
  if (hidden % heads == 0) return hidden / heads;
  config.settings.fail(
      heads_key, fmt::format("is {}; it must divide {}, which is {}", heads, hidden_key, hidden));
}

void read_attention_bias(Config& config, ModelSpec& model, bool fallback) {
  const bool bias = config.flag("attention_bias", fallback);
  for (LayerSpec& layer : model.layers) layer.attention.qkv_bias = layer.attention.out_bias = bias;
}

void read_window(Config& config, ModelSpec& model, std::optional<int64_t> fallback) {
  const std::optional<int64_t> window = config.size_or_none("sliding_window", fallback);
  for (LayerSpec& layer : model.layers) layer.attention.window = window;
}

void read_window_by_layer(Config& config, ModelSpec& model, int64_t fallback,
                          const std::function<bool(int64_t)>& slides) {
  const std::optional<int64_t> window = config.size_or_none("sliding_window", fallback);
  // A longer list is allowed, so that a model can be cut to its first layers.
  const std::vector<std::string> types = config.settings.texts("layer_types");
  if (!types.empty() && types.size() < model.layers.size()) {
    config.settings.expect("layer_types", "a list with an entry for each layer");
  }
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    const bool sliding = types.empty() ? window && slides(i) : types[i] == "sliding_attention";
    const char* type = sliding ? "sliding_attention" : "full_attention";
    if (!types.empty() && types[i] != type) {
      config.settings.fail("layer_types",
                           fmt::format("has {}, which is not implemented", types[i]));
    }
    if (sliding && !window) config.settings.expect("sliding_window", "set, since layers slide");
    if (sliding) model.layers[i].attention.window = window;
    config.resolved["layer_types"].push_back(type);
  }
}

void read_qwen_windows(Config& config, ModelSpec& model) {
  const int64_t first = config.settings.integer("max_window_layers", 0, kMaxLayers).value_or(28);
  if (config.settings.boolean("use_sliding_window").value_or(false)) {
    config.resolved["use_sliding_window"] = true;
    read_window_by_layer(config, model, 4096, [&](int64_t layer) { return layer >= first; });
    return;
  }
  config.ignore({"sliding_window"});
  for (const std::string& type : config.settings.texts("layer_types")) {
    if (type == "full_attention") continue;
    config.settings.fail("layer_types", fmt::format("has {}, but use_sliding_window is off", type));
  }
}

ExpertsSpec read_experts(Config& config, const std::string& key, const std::string& alias,
                         const ExpertsSpec& defaults) {
  const ExpertsSpec experts{.count = config.size(key, alias, defaults.count, kMaxExperts),
                            .chosen = config.size("num_experts_per_tok", defaults.chosen)};
  if (experts.chosen > experts.count) {
    config.settings.fail("num_experts_per_tok",
                         fmt::format("is {}; it must be at most {}, which is {}", experts.chosen,
                                     key, experts.count));
  }
  config.ignore({"router_aux_loss_coef", "router_jitter_noise", "norm_topk_prob"});
  return experts;
}

}  // namespace twinstep

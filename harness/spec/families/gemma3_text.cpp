#include "harness/spec/families/families.h"

namespace twinstep {

// Norms on both sides of each sublayer and over the heads, gated GELU, and mostly sliding layers,
// which have rotary positions of their own.
ModelSpec read_gemma3_text(Config& config) {
  ModelSpec model = read_decoder(config, {.vocab_size = 262208,
                                          .hidden_size = 2304,
                                          .intermediate_size = 9216,
                                          .layers = 26,
                                          .heads = 8,
                                          .kv_heads = 4,
                                          .head_dim = 256,
                                          .max_positions = 131072,
                                          .tied_head = true,
                                          .padding_token = 0});
  model.embedding_scale = std::sqrt(model.hidden_size);
  model.norm.gain_offset = 1;
  model.names.attention_post_norm = "post_attention_layernorm";
  model.names.mlp_norm = "pre_feedforward_layernorm";
  model.names.mlp_post_norm = "post_feedforward_layernorm";
  read_attention_bias(config, model);
  Settings& settings = config.settings;
  const int64_t period = settings.integer("sliding_window_pattern", 1, kMaxLayers).value_or(6);
  read_window_by_layer(config, model, 4096,
                       [&](int64_t layer) { return (layer + 1) % period != 0; });

  Settings by_type = settings.table("rope_parameters");
  const int64_t head_dim = model.layers[0].attention.head_dim;
  const RopeSpec global =
      read_rope(config,
                {.default_theta = 1e6,
                 .tables = {settings.table("rope_scaling"), by_type.table("full_attention")}},
                head_dim, model.max_positions);
  const RopeSpec local = read_rope(config,
                                   {.theta = "rope_local_base_freq",
                                    .tables = {by_type.table("sliding_attention")},
                                    .scalings = {"default"}},
                                   head_dim, model.max_positions);
  by_type.refuse_unknown_keys();
  if (!global.whole_pairs) {
    settings.fail("rope_scaling",
                  "has truncate = false, which transformers passes over in this family; remove it");
  }

  const double scale = 1 / std::sqrt(config.size("query_pre_attn_scalar", 256));
  for (LayerSpec& layer : model.layers) {
    layer.attention.qk_norm = true;
    layer.attention.rope = layer.attention.window ? local : global;
    layer.attention.scale = scale;
    layer.mlp.activation = Activation::gelu_tanh;
    layer.post_norms = true;
  }

  config.require("hidden_activation", {"gelu_pytorch_tanh", "gelu_new", "gelu_fast"});
  config.require("attn_logit_softcapping", {nullptr});
  config.require("final_logit_softcapping", {nullptr});
  if (settings.boolean("use_bidirectional_attention").value_or(false)) {
    settings.fail("use_bidirectional_attention", "is true, and only causal models are implemented");
  }
  return model;
}

}  // namespace twinstep

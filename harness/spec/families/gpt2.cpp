#include "harness/spec/families/families.h"

namespace twinstep {

// LayerNorm, learned positions and GELU, with biases everywhere.
ModelSpec read_gpt2(Config& config) {
  ModelSpec model{.norm = {.centred = true},
                  .learned_positions = true,
                  .names = {.token_embedding = "transformer.wte",
                            .position_embedding = "transformer.wpe",
                            .layers = "transformer.h",
                            .final_norm = "transformer.ln_f",
                            .attention_norm = "ln_1",
                            .qkv = {"attn.c_attn"},
                            .attention_out = "attn.c_proj",
                            .mlp_norm = "ln_2",
                            .mlp_in = {"mlp.c_fc"},
                            .mlp_out = "mlp.c_proj",
                            .inputs_first = true,
                            .norms_first = true}};
  model.vocab_size = config.size("vocab_size", 50257, kMaxTableRows);
  model.hidden_size = config.size("n_embd", "hidden_size", 768, kMaxWidth);
  const int64_t heads = config.size("n_head", "num_attention_heads", 12, kMaxWidth);
  const LayerSpec layer{
      .attention = {.heads = heads,
                    .kv_heads = heads,
                    .head_dim = head_dim_of(config, "n_embd", "n_head"),
                    .qkv_bias = true,
                    .out_bias = true},
      .mlp = {.size = config.size("n_inner", 4 * model.hidden_size, 4 * kMaxWidth),
              .activation = Activation::gelu_tanh,
              .gated = false,
              .bias = true}};
  model.layers.assign(config.size("n_layer", "num_hidden_layers", 12, kMaxLayers), layer);
  model.max_positions = config.size("n_positions", "max_position_embeddings", 1024, kMaxTableRows);
  model.length_limit = model.max_positions;
  model.tied_head = config.flag("tie_word_embeddings", true);
  model.norm.eps = config.positive("layer_norm_epsilon", 1e-5);
  model.initializer_range = config.resolved["initializer_range"];
  model.output_initializer_range = model.initializer_range / std::sqrt(2 * model.layers.size());

  config.require("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  config.require("scale_attn_weights", {true});
  config.require("scale_attn_by_inverse_layer_idx", {false});
  config.require("reorder_and_upcast_attn", {false});
  config.turn_dropout_off({"attn_pdrop", "embd_pdrop", "resid_pdrop"}, 0.1);
  return model;
}

}  // namespace twinstep

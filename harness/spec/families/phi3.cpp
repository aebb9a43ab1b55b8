#include "harness/spec/families/families.h"

namespace twinstep {

// Llama with joined matrices, a sliding window, and heads that may be rotated in part.
ModelSpec read_phi3(Config& config) {
  ModelSpec model = read_decoder(config, {.vocab_size = 32064,
                                          .hidden_size = 3072,
                                          .intermediate_size = 8192,
                                          .max_positions = 4096,
                                          .norm_eps = 1e-5,
                                          .padding_token = 32000});
  model.names.qkv = {"self_attn.qkv_proj"};
  model.names.mlp_in = {"mlp.gate_up_proj"};
  read_window(config, model, std::nullopt);

  const int64_t original = config.size("original_max_position_embeddings", 4096, kMaxTableRows);
  const RopeSpec rope = read_rope(config,
                                  {.tables = usual_rope_tables(config),
                                   .scalings = {"default", "longrope"},
                                   .partial = true,
                                   .original_positions = original},
                                  model.layers[0].attention.head_dim, model.max_positions);
  for (LayerSpec& layer : model.layers) layer.attention.rope = rope;
  // Beyond that, transformers changes the factors of a whole batch. A document's loss would then
  // depend on the others in its batch.
  if (rope.scaling == RopeScaling::longrope) model.length_limit = original;

  config.require("hidden_act", {"silu", "swish"});
  config.turn_dropout_off({"resid_pdrop"});
  config.ignore({"auto_map", "embd_pdrop", "full_attn_mod", "interpolate_factor"});
  return model;
}

}  // namespace twinstep

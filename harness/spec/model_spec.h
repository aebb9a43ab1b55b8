#pragma once

#include "harness/spec/layer_spec.h"

#include <string>

namespace twinstep {

/// What all the norms of a model have in common.
struct NormSpec {
  bool centred = false;  // LayerNorm, which has a bias too; else RMSNorm
  double eps = 1e-6;
  double gain_offset = 0;  // the gain is the stored weight plus this
};

/// What transformers calls a family's modules. The defaults are Llama's.
struct ModuleNames {
  std::string token_embedding = "model.embed_tokens";
  std::string position_embedding;
  std::string layers = "model.layers";
  std::string final_norm = "model.norm";
  std::string head = "lm_head";

  // Within a layer. `qkv` and `mlp_in` have one name where the checkpoint joins their matrices.
  std::string attention_norm = "input_layernorm";
  std::vector<std::string> qkv{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  std::string q_norm = "self_attn.q_norm";
  std::string k_norm = "self_attn.k_norm";
  std::string attention_out = "self_attn.o_proj";
  std::string attention_post_norm;
  std::string mlp_norm = "post_attention_layernorm";
  std::vector<std::string> mlp_in{"mlp.gate_proj", "mlp.up_proj"};
  std::string mlp_out = "mlp.down_proj";
  std::string mlp_post_norm;

  bool inputs_first = false;  // matrices are stored as [in, out], and not as [out, in]
  bool norms_first = false;   // a norm is listed before its sublayer, and not at the layer's end

  /// The start of the names within a layer, such as "model.layers.3."
  std::string layer(size_t index) const { return layers + "." + std::to_string(index) + "."; }
};

/// A decoder-only transformer, as a file in families/ reads it from a config.json.
struct ModelSpec {
  std::string type;          // `model_type`
  std::string architecture;  // transformers' class
  std::string config;        // the JSON that it was read from, with the defaults filled in

  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  std::vector<LayerSpec> layers;
  NormSpec norm;
  bool learned_positions = false;
  double embedding_scale = 1;
  bool tied_head = false;
  /// Looking this token up adds nothing to the embedding's gradient (nn.Embedding's padding_idx).
  std::optional<int64_t> padding_token;
  ModuleNames names;

  int64_t max_positions = 0;
  /// On longer documents the model is not defined.
  std::optional<int64_t> length_limit;

  // The standard deviations of seeded weights.
  double initializer_range = 0.02;
  double output_initializer_range = 0.02;  // of the matrices that write to the residual stream
};

enum class ParameterRole : uint8_t { embedding, matrix, bias, gain, head };

struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
  ParameterRole role;
  int64_t idle = 0;  // the elements that a token does not meet: those of experts not chosen

  int64_t size() const;
  int64_t active_size() const { return size() - idle; }
};

/// The names and shapes of transformers' named_parameters(), a tied tensor once. The first group
/// has the embeddings, then comes one for each layer, and the last has the final norm and the head.
std::vector<std::vector<Parameter>> parameter_groups(const ModelSpec& model);
/// The same in one list. A tensor's place in it chooses its seeded values.
std::vector<Parameter> parameters_of(const ModelSpec& model);

int64_t parameter_count(const ModelSpec& model);
/// Without the experts that a token is not sent to.
int64_t active_parameter_count(const ModelSpec& model);

}  // namespace twinstep

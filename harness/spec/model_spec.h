#pragma once

#include "harness/io/enum_names.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace twinstep {

enum class Family : uint8_t {
  llama,  // RMSNorm, rotary positions, SwiGLU; matrices are [out, in]
  gpt2,   // LayerNorm, learned positions, tanh GELU; matrices are [in, out]
};
constexpr auto names_of(Family) { return names("llama", "gpt2"); }

/// The members of the Llama family. Qwen2 has biases on q, k and v alone.
enum class LlamaKind : uint8_t { llama, qwen2, mistral };

/// Llama 3 turns slowly by `factor` the pairs that make fewer than `low_turns` turns within
/// `original_positions`, leaves those with more than `high_turns`, and blends between.
struct RopeScaling {
  double factor = 1;
  double low_turns = 1;
  double high_turns = 4;
  int64_t original_positions = 8192;
};

/// A decoder-only transformer. The defaults are the tiny Llama of a scenario without a model.
struct ModelSpec {
  Family family = Family::llama;
  int64_t vocab_size = 320;
  int64_t hidden_size = 64;
  int64_t intermediate_size = 176;
  int64_t layers = 2;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 16;
  int64_t max_positions = 1024;
  bool tied_head = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  double norm_eps = 1e-6;
  double rope_theta = 10000;
  double initializer_range = 0.02;
  /// Looking this token up adds nothing to the embedding's gradient (nn.Embedding's padding_idx).
  std::optional<int64_t> padding_token;
  LlamaKind kind = LlamaKind::llama;
  std::optional<RopeScaling> rope_scaling;
  /// A token attends to this many, itself included. Only the reference implements it.
  std::optional<int64_t> sliding_window;
};

enum class ParameterRole : uint8_t { embedding, matrix, bias, gain, head };

struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
  ParameterRole role;

  int64_t size() const;
};

/// The names and shapes of transformers' named_parameters(), in its order; a tied tensor once.
std::vector<Parameter> parameters_of(const ModelSpec& model);

int64_t parameter_count(const ModelSpec& model);

}  // namespace twinstep

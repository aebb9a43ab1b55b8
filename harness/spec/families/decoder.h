#pragma once

// What the descendants of Llama have in common. Their files add what differs.

#include "harness/spec/families/rope.h"
#include "harness/spec/model_spec.h"

namespace twinstep {

/// transformers' defaults for a family.
struct DecoderDefaults {
  int64_t vocab_size = 32000;
  int64_t hidden_size = 4096;
  int64_t intermediate_size = 11008;
  int64_t layers = 32;
  int64_t heads = 32;
  std::optional<int64_t> kv_heads;  // else as many as heads
  std::optional<int64_t> head_dim;  // else hidden_size / heads
  int64_t max_positions = 2048;
  double norm_eps = 1e-6;
  double rope_theta = 10000;
  bool tied_head = false;
  std::optional<int64_t> padding_token;
};

/// Equal layers with RMSNorm, grouped-query attention and a gated MLP, and no positions yet.
ModelSpec read_decoder(Config& config, const DecoderDefaults& defaults);
/// The same with SiLU and rotary positions.
ModelSpec read_llama_like(Config& config, const DecoderDefaults& defaults);

/// Throws unless `heads_key` divides `hidden_key`, and returns the quotient.
int64_t head_dim_of(const Config& config, const std::string& hidden_key,
                    const std::string& heads_key);

/// `attention_bias`, for all four projections.
void read_attention_bias(Config& config, ModelSpec& model, bool fallback = false);

/// `sliding_window`, for every layer.
void read_window(Config& config, ModelSpec& model, std::optional<int64_t> fallback);
/// `sliding_window`, for the layers that `layer_types` names, or else that `slides` picks.
void read_window_by_layer(Config& config, ModelSpec& model, int64_t fallback,
                          const std::function<bool(int64_t layer)>& slides);
/// Qwen's: with `use_sliding_window`, from layer `max_window_layers` on.
void read_qwen_windows(Config& config, ModelSpec& model);

/// The number of experts, under either of its names, and `num_experts_per_tok`.
ExpertsSpec read_experts(Config& config, const std::string& key, const std::string& alias,
                         const ExpertsSpec& defaults);

}  // namespace twinstep

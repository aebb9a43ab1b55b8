#pragma once

// The features of one transformer layer. A family sets them, and each trainer has a step for each.

#include "harness/io/enum_names.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

namespace twinstep {

/// How a model is stretched to longer documents: by turning some pairs more slowly.
enum class RopeScaling : uint8_t {
  none,
  linear,    // all pairs, by `factor`
  llama3,    // the slow pairs by `factor`, with a blend that is linear in their turns
  yarn,      // likewise, with a blend that is linear in their index
  longrope,  // each pair by its own factor
};
constexpr auto names_of(RopeScaling) {
  return names("default", "linear", "llama3", "yarn", "longrope");
}

/// Rotary positions. At position p, elements i and i + width/2 of each query and key head turn
/// together by the angle p / theta^(2i / width).
struct RopeSpec {
  double theta = 10000;
  int64_t width = 0;  // the rest of a head is left as it is
  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  // A pair is slow if it makes fewer than `slow_turns` turns within `original_positions`, and is
  // not scaled at all if it makes more than `fast_turns`.
  int64_t original_positions = 0;
  double slow_turns = 0;
  double fast_turns = 0;
  bool whole_pairs = true;           // yarn: the blend's ends are rounded outwards
  std::vector<double> pair_factors;  // longrope
  double amplitude = 1;              // multiplies the cosines and sines

  friend bool operator==(const RopeSpec&, const RopeSpec&) = default;
};

/// DeepSeek's attention, whose queries, keys and values come through narrow projections.
struct LatentSpec {
  std::optional<int64_t> query_rank;
  int64_t key_value_rank = 0;
  int64_t rotary_dim = 0;  // the part of a key that all heads share
  int64_t value_dim = 0;
};

struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  bool qkv_bias = false;
  bool out_bias = false;
  bool qk_norm = false;  // a norm over each query and key head, before the rotation
  std::optional<RopeSpec> rope;
  std::optional<int64_t> window;  // a token attends to this many, itself included
  std::optional<double> scale;    // of the scores

  // These are counted, and not trained.
  bool sinks = false;  // a learned score for each head, which joins its softmax
  std::optional<LatentSpec> latent;

  double score_scale() const { return scale.value_or(1 / std::sqrt(head_dim)); }
  int64_t value_dim() const { return latent ? latent->value_dim : head_dim; }
};

enum class Activation : uint8_t { silu, gelu_tanh };

/// A router sends each token to `chosen` of `count` MLPs. Counted, and not trained.
struct ExpertsSpec {
  int64_t count = 0;
  int64_t chosen = 0;
  int64_t shared = 0;  // more experts, which every token passes
};

/// out(activation(in(x))), or when gated out(activation(gate(x)) * up(x)).
struct MlpSpec {
  int64_t size = 0;  // of the activation; with experts, of each
  Activation activation = Activation::silu;
  bool gated = true;
  bool bias = false;
  std::optional<ExpertsSpec> experts;
};

/// x += attention(norm(x));  x += mlp(norm(x))
struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;
  bool post_norms = false;  // each of the two results passes a norm before it is added
};

}  // namespace twinstep

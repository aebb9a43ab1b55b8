#pragma once

#include "harness/spec/families/config.h"
#include "harness/spec/layer_spec.h"

namespace twinstep {

/// Where a family's config describes rotary positions, and what it may say there.
struct RopeKeys {
  std::string theta = "rope_theta";
  double default_theta = 10000;
  /// Any of them may hold the scaling and the theta: `rope_scaling` does before transformers 5,
  /// and `rope_parameters` since.
  std::vector<Settings> tables;
  std::vector<Json> scalings{"default", "linear", "llama3", "yarn"};
  bool partial = false;  // whether `partial_rotary_factor` may be below 1
  /// Overrides the tables' `original_max_position_embeddings`.
  std::optional<int64_t> original_positions;
};

/// `rope_scaling` and `rope_parameters`.
std::vector<Settings> usual_rope_tables(Config& config);

RopeSpec read_rope(Config& config, RopeKeys keys, int64_t head_dim, int64_t max_positions);

}  // namespace twinstep

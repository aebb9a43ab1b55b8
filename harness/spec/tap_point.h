#pragma once

#include <cstdint>

namespace twinstep {

/// Where our trainer can be tapped: at a matrix with a row for each token, or in the head for each
/// target of a chunk.
enum class Point : uint8_t {
  input,  // the residual stream, like `middle` and `output`
  attention_normed,
  qkv,
  attended,
  attention_projected,
  attention_branch,  // that, or its post norm
  middle,
  mlp_normed,
  preactivation,
  activated,
  mlp_projected,
  mlp_branch,
  output,
  head_normed,
  logits,
};

}  // namespace twinstep

#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>

namespace twinstep::reference {

/// Queries, keys and values, each [heads, tokens, d].
using Qkv = std::array<at::Tensor, 3>;

/// Attention in memory that is linear in the length. `attend` gets `at_once` queries at a time,
/// with the keys and values up to the last of them that any can see within `window`. It is called
/// again during backward.
at::Tensor by_pieces(const Qkv& qkv, int64_t at_once, int64_t window,
                     std::function<at::Tensor(const Qkv&)> attend);

}  // namespace twinstep::reference

#pragma once

#include "harness/spec/model_spec.h"

namespace twinstep::testing {

/// GPT-2 124M.
inline constexpr ModelSpec kGpt2{.family = Family::gpt2,
                                 .vocab_size = 50257,
                                 .hidden_size = 768,
                                 .intermediate_size = 3072,
                                 .layers = 12,
                                 .heads = 12,
                                 .kv_heads = 12,
                                 .head_dim = 64,
                                 .tied_head = true};

}  // namespace twinstep::testing

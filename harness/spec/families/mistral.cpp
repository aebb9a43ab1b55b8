#include "harness/spec/families/families.h"

namespace twinstep {

// Llama with a sliding window in every layer.
ModelSpec read_mistral(Config& config) {
  ModelSpec model =
      read_llama_like(config, {.intermediate_size = 14336, .kv_heads = 8, .max_positions = 131072});
  read_window(config, model, 4096);
  return model;
}

}  // namespace twinstep

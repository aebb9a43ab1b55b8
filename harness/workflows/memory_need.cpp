#include "harness/workflows/memory_need.h"

#include "harness/io/errors.h"
#include "harness/result/provenance.h"
#include "harness/result/terminal.h"

namespace twinstep {

// Autograd keeps each layer's attention weights and rows. Three more matrices of attention weights,
// and three of logits, exist for a moment.
double reference_activations(const ModelSpec& model, const std::vector<Document>& documents) {
  int64_t longest = 0;
  for (const Document& document : documents) longest = std::max(longest, document.length());
  int64_t per_token = 3 * (model.layers[0].attention.heads * longest + model.vocab_size);
  for (const LayerSpec& layer : model.layers) {
    per_token += layer.attention.heads * longest + 12 * model.hidden_size + 4 * layer.mlp.size;
  }
  return static_cast<double>(per_token) * static_cast<double>(longest);
}

void require_memory(double bytes, const std::string& what, const std::string& remedy) {
  const auto available = static_cast<double>(usable_memory_bytes());
  if (bytes <= available) return;
  throw RunError("{} needs about {} here, and this machine has {}; use {}", what,
                 in_units(bytes, "B"), in_units(available, "B"), remedy);
}

}  // namespace twinstep

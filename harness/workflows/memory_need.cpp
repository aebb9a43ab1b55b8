#include "harness/workflows/memory_need.h"

#include "harness/io/errors.h"
#include "harness/result/provenance.h"
#include "harness/result/terminal.h"

namespace twinstep {

// It keeps each layer's attention weights and rows, and has three more such matrices, and logits,
// under way.
double reference_activations(const ModelSpec& model, const std::vector<Document>& documents) {
  int64_t longest = 0;
  for (const Document& document : documents) longest = std::max(longest, document.length());
  const int64_t rows = model.layers * (12 * model.hidden_size + 4 * model.intermediate_size);
  return static_cast<double>((model.layers + 3) * model.heads * longest + rows +
                             3 * model.vocab_size) *
         static_cast<double>(longest);
}

void require_memory(double bytes, const std::string& what, const std::string& remedy) {
  const auto available = static_cast<double>(usable_memory_bytes());
  if (bytes <= available) return;
  throw RunError("{} needs about {} here, and this machine has {}; use {}", what,
                 in_units(bytes, "B"), in_units(available, "B"), remedy);
}

}  // namespace twinstep

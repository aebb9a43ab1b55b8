#include "optimized/model/workspace_size.h"

#include "optimized/model/workspace.h"

#include <algorithm>

namespace twinstep::optimized {
namespace {

constexpr int64_t kFloat = sizeof(float);
constexpr int64_t kIndex = sizeof(int64_t);
constexpr int64_t kMatricesPerLayer = 16;  // at most; the rest of the model takes two layers' worth

int64_t head_rows_limit(int64_t vocab_size) {
  constexpr int64_t kLogitsAtOnce = 8 << 20;
  constexpr int64_t kMinRowsAtOnce = 256;  // below this, the head's products wait for memory
  return std::max(kLogitsAtOnce / vocab_size, kMinRowsAtOnce);
}

double product(int64_t a, int64_t b) { return static_cast<double>(a) * static_cast<double>(b); }

}  // namespace

int64_t head_rows_at_once(int64_t targets, int64_t vocab_size) {
  const int64_t limit = head_rows_limit(vocab_size);
  const int64_t chunks = std::max<int64_t>((targets + limit - 1) / limit, 1);
  return (targets + chunks - 1) / chunks;
}

double workspace_bytes(const ModelSpec& model, Precision precision, bool recompute, int64_t rows) {
  const HeadShape heads{model.heads, model.kv_heads, model.head_dim};
  const int64_t hidden = model.hidden_size;
  const int64_t inner = model.intermediate_size;
  const int64_t preactivation = model.family == Family::llama ? 2 * inner : inner;
  const int64_t working = bytes_per_element(precision);
  const int64_t copy = precision == Precision::fp32 ? 0 : working;  // of Layers::to_working

  // Bytes a row.
  const int64_t normed = 2 * kFloat + working * hidden;
  const int64_t saved = 2 * normed +
                        kFloat * (heads.qkv_width() + heads.heads + hidden + preactivation) +
                        (kFloat + copy) * heads.query_width() + working * inner;
  const int64_t backward =
      (kFloat + copy) * hidden +
      std::max(kFloat * inner + working * preactivation,
               kFloat * heads.query_width() + (kFloat + copy) * heads.qkv_width());
  const int64_t stream = 2 * kIndex + kFloat * (model.head_dim + hidden * (model.layers + 2));
  const int64_t in_head = normed + 3 * kFloat * hidden + (kFloat + copy) * model.vocab_size;

  const double head = product(rows, 2 * kIndex + 2 * kFloat) +
                      product(std::min(rows, head_rows_limit(model.vocab_size)), in_head);
  const double kept = product(rows, stream + (recompute ? 0 : saved * model.layers));
  const double passing = std::max(head, product(rows, backward + (recompute ? saved : 0)));
  return kept + passing + product(kMatricesPerLayer * (model.layers + 2), Workspace::kAlignment);
}

}  // namespace twinstep::optimized

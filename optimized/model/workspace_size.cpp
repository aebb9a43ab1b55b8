#include "optimized/model/workspace_size.h"

#include "optimized/model/rotary_table.h"
#include "optimized/model/workspace.h"

#include <algorithm>

namespace twinstep::optimized {
namespace {

constexpr int64_t kFloat = sizeof(float);
constexpr int64_t kStatistics = 2 * kFloat;  // of a norm
constexpr int64_t kIndex = sizeof(int64_t);
constexpr int64_t kMatricesPerLayer = 24;  // at most; the rest of the model takes two layers' worth

int64_t head_rows_limit(int64_t vocab_size) {
  constexpr int64_t kLogitsAtOnce = 8 << 20;
  constexpr int64_t kMinRowsAtOnce = 256;  // below this, the head's products wait for memory
  return std::max(kLogitsAtOnce / vocab_size, kMinRowsAtOnce);
}

double product(int64_t a, int64_t b) { return static_cast<double>(a) * static_cast<double>(b); }

/// Bytes a row.
struct BlockBytes {
  int64_t saved;     // by forward, for backward
  int64_t backward;  // held for a moment
};

// `copy` is what an element costs in Layers::to_working.
BlockBytes block_bytes(const LayerSpec& layer, int64_t hidden, int64_t working, int64_t copy) {
  const HeadShape heads{layer.attention.heads, layer.attention.kv_heads, layer.attention.head_dim};
  const std::optional<ExpertsSpec>& experts = layer.mlp.experts;
  const int64_t inner = layer.mlp.size * (experts ? experts->chosen + experts->shared : 1);
  const int64_t preactivation = layer.mlp.gated ? 2 * inner : inner;

  BlockBytes bytes{
      .saved = 2 * (kStatistics + working * hidden) +
               kFloat * (heads.qkv_width() + heads.heads + hidden + preactivation) +
               (kFloat + copy) * heads.query_width() + working * inner,
      .backward = (kFloat + copy) * hidden +
                  std::max(kFloat * inner + working * preactivation,
                           kFloat * heads.query_width() + (kFloat + copy) * heads.qkv_width())};
  if (layer.attention.qk_norm) {
    bytes.saved += (heads.heads + heads.kv_heads) * (kStatistics + kFloat * heads.head_dim);
  }
  if (layer.post_norms) {
    bytes.saved += 2 * (kStatistics + kFloat * hidden);
    bytes.backward += 2 * kFloat * hidden;  // a post norm's gradient, and the recomputed output
  }
  return bytes;
}

}  // namespace

int64_t head_rows_at_once(int64_t targets, int64_t vocab_size) {
  const int64_t limit = head_rows_limit(vocab_size);
  const int64_t chunks = std::max<int64_t>((targets + limit - 1) / limit, 1);
  return (targets + chunks - 1) / chunks;
}

double workspace_bytes(const ModelSpec& model, Precision precision, bool recompute, int64_t rows) {
  const int64_t hidden = model.hidden_size;
  const int64_t layers = std::ssize(model.layers);
  const int64_t working = bytes_per_element(precision);
  const int64_t copy = precision == Precision::fp32 ? 0 : working;

  // Bytes a row: those kept through the whole pass, and the most that one block adds to them.
  int64_t kept = 2 * kIndex + kFloat * hidden * (layers + 2);
  for (const RopeSpec& rope : distinct_ropes(model)) kept += kFloat * rope.width;
  int64_t passing = 0;
  for (const LayerSpec& layer : model.layers) {
    const auto [saved, backward] = block_bytes(layer, hidden, working, copy);
    kept += recompute ? 0 : saved;
    passing = std::max(passing, backward + (recompute ? saved : 0));
  }
  const int64_t in_head =
      kStatistics + (working + 3 * kFloat) * hidden + (kFloat + copy) * model.vocab_size;
  const double head = product(rows, 2 * kIndex + 2 * kFloat) +
                      product(std::min(rows, head_rows_limit(model.vocab_size)), in_head);
  return product(rows, kept) + std::max(head, product(rows, passing)) +
         product(kMatricesPerLayer * (layers + 2), Workspace::kAlignment);
}

}  // namespace twinstep::optimized

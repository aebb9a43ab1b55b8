#include "optimized/model/activation_plan.h"

#include "optimized/backend/gpu/device.h"
#include "optimized/backend/path_groups.h"
#include "optimized/model/device_batch.h"
#include "optimized/model/rotary_table.h"

#include <algorithm>

namespace twinstep::optimized {
namespace {

constexpr int64_t kFloat = sizeof(float);
constexpr int64_t kStatistics = 2 * kFloat;  // of a norm
constexpr int64_t kMatricesPerLayer = 24;  // at most; the rest of the model takes two layers' worth
constexpr int64_t kChunkTableBytes = sizeof(StepSlice) + sizeof(SquaredNorms) + sizeof(int);
constexpr int64_t kBlasWorkspaces = 64 << 20;  // LibTorch's for cuBLAS and cuBLASLt, on Hopper
constexpr int64_t kMostMultiprocessors = 192;  // of any GPU

double product(int64_t a, int64_t b) { return static_cast<double>(a) * static_cast<double>(b); }

HeadShape heads_of(const LayerSpec& layer) {
  return {layer.attention.heads, layer.attention.kv_heads, layer.attention.head_dim};
}

/// The bytes of an element.
struct ElementBytes {
  int64_t working;
  int64_t activation;
  int64_t copy;  // what it costs in Layers::to_working
};

/// Bytes that a layer takes.
struct LayerBytes {
  double saved;     // by forward, for backward
  double backward;  // held for a moment
};

/// Those that are kept through the whole pass, and the most that one layer adds to them.
template <typename BytesOf>
LayerBytes over_layers(const TrainingSpec& spec, const BytesOf& bytes_of) {
  LayerBytes total{};
  for (const LayerSpec& layer : spec.model.layers) {
    const auto [saved, backward] = bytes_of(layer);
    total.saved += spec.recompute ? 0 : saved;
    total.backward = std::max(total.backward, backward + (spec.recompute ? saved : 0));
  }
  return total;
}

// For one row.
LayerBytes block_bytes(const LayerSpec& layer, int64_t hidden, const ElementBytes& element,
                       bool attention_allocates) {
  const auto [working, activation, copy] = element;
  const HeadShape heads = heads_of(layer);
  const std::optional<ExpertsSpec>& experts = layer.mlp.experts;
  const int64_t inner = layer.mlp.size * (experts ? experts->chosen + experts->shared : 1);
  const int64_t preactivation = layer.mlp.gated ? 2 * inner : inner;

  int64_t saved = 2 * (kStatistics + working * hidden) + kFloat * hidden +
                  activation * (heads.qkv_width() + preactivation) + working * inner;
  int64_t backward =
      (activation + copy) * hidden +
      std::max(activation * inner + working * preactivation,
               activation * heads.query_width() + (activation + copy) * heads.qkv_width());
  if (!attention_allocates)
    saved += kFloat * heads.heads + (activation + copy) * heads.query_width();
  if (layer.attention.qk_norm) {
    saved += (heads.heads + heads.kv_heads) * (kStatistics + activation * heads.head_dim);
  }
  if (layer.post_norms) {
    saved += 2 * (kStatistics + activation * hidden);
    backward += activation * hidden;
  }
  return {static_cast<double>(saved), static_cast<double>(backward)};
}

LayerBytes gpu_attention_bytes(const TrainingSpec& spec, const HeadShape& heads, int64_t rows) {
  const int64_t working = bytes_per_element(spec.precision);
  const int64_t documents = std::min(rows, spec.batch.documents);
  const double results = product(rows, working * heads.query_width() + kFloat * heads.heads);
  const double qkv = product(rows, working * heads.qkv_width());
  const int64_t keys = spec.batch.packs_trees() ? std::min(kKeysPerRow, documents) * rows : rows;
  // To do without atomics, it keeps as many sums as it takes to fill the GPU.
  const int64_t sums = spec.deterministic ? kMostMultiprocessors / heads.heads + 1 : 1;
  const auto of_queries = static_cast<double>(gpu::flash_backward_bytes(heads, rows, 0, documents));
  double backward = qkv + of_queries * static_cast<double>(sums) +
                    static_cast<double>(gpu::flash_backward_bytes(heads, 0, keys, 0));
  // One group's keys and values, their gradients, one of those in fp32, and the sums of both.
  if (keys > rows) {
    backward += product(keys, (4 * working + kFloat) * heads.key_width()) +
                product(rows, 2 * kFloat * heads.key_width());
  }
  if (gpu::flash_takes(dtype_of(spec.precision), heads.head_dim)) return {results, backward};
  // Under autograd: a copy of qkv, then each of the three and the output for every head, padded.
  const double expanded = product(rows, 4 * working * heads.heads * (heads.head_dim + 7));
  return {results + qkv + expanded, backward + 2 * qkv + expanded};
}

}  // namespace

ActivationPlan::ActivationPlan(const TrainingSpec& spec)
    : spec_(spec), fused_on_gpu_(spec.device != Device::cpu && spec.fused_kernels) {}

// Every row starts a cache line, whatever the vocabulary. On the CPU the rows of a large one are an
// odd multiple of 32 elements apart, so that a column does not fall into one cache set.
int64_t ActivationPlan::logits_stride() const {
  const int64_t vocab_size = spec_.model.vocab_size;
  if (fused_on_gpu_) return (vocab_size + 63) / 64 * 64;
  return spec_.fused_kernels && vocab_size >= 1024 ? ((vocab_size + 31) / 32 | 1) * 32 : vocab_size;
}

// With fewer rows than the second figure, the head's products wait for memory.
int64_t ActivationPlan::head_rows_limit() const {
  const int64_t vocab_size = spec_.model.vocab_size;
  if (fused_on_gpu_) return std::max<int64_t>((256 << 20) / vocab_size, 4096);
  return std::max<int64_t>((8 << 20) / vocab_size, 256);
}

int64_t ActivationPlan::head_rows_at_once(int64_t targets, int64_t rows) const {
  const int64_t limit = std::clamp<int64_t>(rows, 1, head_rows_limit());
  const int64_t chunks = std::max<int64_t>((targets + limit - 1) / limit, 1);
  return (targets + chunks - 1) / chunks;
}

// It does where the other rows' MLP would have taken more memory than the copies of these take. So
// the workspace needs no room for them.
bool ActivationPlan::leaves_out_rows(int64_t rows, int64_t targets) const {
  const LayerSpec& layer = spec_.model.layers.back();
  const int64_t hidden = spec_.model.hidden_size;
  const int64_t working = bytes_per_element(spec_.precision);
  const int64_t activation = fused_on_gpu_ ? working : kFloat;
  const int64_t mlp =
      working * hidden + (working + activation * (layer.mlp.gated ? 2 : 1)) * layer.mlp.size;
  const int64_t copies = kFloat * hidden + (working + activation) * heads_of(layer).query_width();
  return targets * copies < (rows - targets) * mlp;
}

double ActivationPlan::workspace_bytes(int64_t rows) const {
  const ModelSpec& model = spec_.model;
  const int64_t hidden = model.hidden_size;
  const int64_t layers = std::ssize(model.layers);
  const int64_t working = bytes_per_element(spec_.precision);
  const int64_t activation = fused_on_gpu_ ? working : kFloat;
  const int64_t copy = activation == working ? 0 : working;

  // Bytes a row. The stream is kept at each block's input and after the last, with its gradient.
  int64_t kept = DeviceBatch::kBytesPerRow + kFloat * hidden * (layers + 2);
  if (activation != kFloat) kept += activation * hidden;
  for (const RopeSpec& rope : distinct_ropes(model)) kept += kFloat * rope.width;
  const LayerBytes blocks = over_layers(spec_, [&](const LayerSpec& layer) {
    LayerBytes bytes = block_bytes(layer, hidden, {working, activation, copy}, fused_on_gpu_);
    if (spec_.recompute) bytes.backward += product(activation, hidden);  // the second run's branch
    return bytes;
  });
  const int64_t in_head = kStatistics + (working + activation + 2 * kFloat) * hidden +
                          (activation + copy) * logits_stride();
  const double head = product(std::min(rows, head_rows_limit()), in_head);

  const auto count = static_cast<double>(rows);
  return product(rows, kept) + count * blocks.saved + std::max(head, count * blocks.backward) +
         product(kMatricesPerLayer * (layers + 2), Workspace::kAlignment) +
         DeviceBatch::kFixedBytes;
}

double ActivationPlan::attention_bytes(int64_t rows) const {
  if (!fused_on_gpu_) return 0;
  const LayerBytes bytes = over_layers(spec_, [&](const LayerSpec& layer) {
    return gpu_attention_bytes(spec_, heads_of(layer), rows);
  });
  return bytes.saved + bytes.backward;
}

double ActivationPlan::total_bytes(int64_t rows) const {
  double bytes = workspace_bytes(rows) + attention_bytes(rows);
  for (const RopeSpec& rope : distinct_ropes(spec_.model)) {
    bytes += product(RotaryTable::positions_for(rows), kFloat * rope.width);
  }
  if (spec_.device == Device::cpu) return bytes;
  for (const Parameter& parameter : parameters_of(spec_.model)) {
    bytes += product(parameter.size() / gpu::kStepChunk + 2, kChunkTableBytes);
  }
  if (fused_on_gpu_) bytes += kFloat * (gpu::SumScratch::kFloats + gpu::SumScratch::kCounters);
  return spec_.device == Device::cuda ? bytes + kBlasWorkspaces : bytes;
}

}  // namespace twinstep::optimized

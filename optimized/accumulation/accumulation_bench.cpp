// From a step's documents to its summed gradient: the packer, and the stream of micro-batches.

#include "harness/spec/families/model_config.h"
#include "harness/testing/benchmarks.h"
#include "optimized/accumulation/micro_batch_stream.h"
#include "optimized/flops/flop_counter.h"
#include "optimized/model/transformer.h"
#include "optimized/packing/best_fit.h"
#include "optimized/zero/zero_optimizer.h"
#include "reference/gradient.h"

#include <ATen/ops/randn.h>

#include <random>

namespace twinstep::testing {
namespace {

using namespace twinstep::optimized;

constexpr int64_t kRowLength = 2048;

std::vector<int64_t> random_lengths(int64_t count, int64_t longest) {
  std::mt19937_64 random(1);
  std::vector<int64_t> lengths(count);
  for (int64_t& length : lengths) length = 1 + static_cast<int64_t>(random() % longest);
  return lengths;
}

// Best-fit decreasing as the textbook has it: every row is tried for every document.
size_t textbook_rows(std::vector<int64_t> lengths) {
  std::ranges::sort(lengths, std::greater());
  std::vector<int64_t> room;
  for (const int64_t length : lengths) {
    int64_t* tightest = nullptr;
    for (int64_t& left : room) {
      if (left >= length && (tightest == nullptr || left < *tightest)) tightest = &left;
    }
    if (tightest == nullptr) tightest = &room.emplace_back(kRowLength);
    *tightest -= length;
  }
  return room.size();
}

// The bytes are those of the token ids that it places.
void packer(benchmark::State& state, bool textbook) {
  const std::vector<int64_t> lengths = random_lengths(state.range(0), kRowLength);
  size_t rows = 0;
  measure(state, {.bytes = sizeof(int64_t) * std::reduce(lengths.begin(), lengths.end(), 0.0)},
          [&] {
            rows = textbook ? textbook_rows(lengths) : best_fit_rows(lengths, kRowLength).size();
          });
  state.counters["rows"] = static_cast<double>(rows);
}

/// 32 short documents on a Llama of 4M parameters.
struct Step {
  Step() {
    spec.model = model_from({{"vocab_size", 4096},
                             {"hidden_size", 256},
                             {"intermediate_size", 704},
                             {"num_hidden_layers", 4},
                             {"num_attention_heads", 4},
                             {"num_key_value_heads", 2},
                             {"tie_word_embeddings", true}});
    weights = all_weights(spec.model,
                          [](const Parameter& each) { return at::randn(each.shape).mul_(0.02); });
    const FlopCounter counter(spec.model);
    for (const int64_t length : random_lengths(32, 256)) {
      const std::vector<int64_t> ids = random_lengths(length, spec.model.vocab_size - 1);
      documents.push_back({ids, ids});
      work.flops += counter.of_document(length, length - 1).needed.approximate();
    }
  }

  TrainingSpec spec;
  TensorMap weights;
  std::vector<Document> documents;
  Work work;
};

void accumulation(benchmark::State& state, const BackendPtr& backend, Device device) {
  Step step;
  step.spec.device = device;  // which decides how a batch is laid out for attention
  SoloGroup group(*backend);
  Transformer model(step.spec, *backend);
  const Partition partition(model.layout().buckets, {}, Precision::fp32, *backend, group);
  ZeroOptimizer optimizer(partition, {},
                          {[&](const Parameter& each) { return step.weights.at(each.name); }});
  GradientReducer& gradients = optimizer.gradients();
  const auto accumulate = [&] {
    gradients.begin_step();
    MicroBatchStream stream(step.documents, step.spec, /*rank=*/0);
    while (const std::optional<MicroBatch> batch = stream.next()) {
      gradients.begin_micro_batch(batch->last);
      model.forward_backward(*batch, 1, optimizer.weights(), gradients);
      gradients.end_micro_batch();
    }
    gradients.end_step();
  };
  measure(state, step.work, accumulate, backend.get());
}

void reference_accumulation(benchmark::State& state) {
  const Step step;
  measure(state, step.work, [&] {
    reference::loss_and_gradient(step.spec.model, step.weights, step.documents, step.spec.objective,
                                 {.dtype = at::kFloat});
  });
}

}  // namespace

void add_accumulation_cases() {
  add_case("packer/cpu", packer, false)->Arg(256)->Arg(16384);
  add_case("packer/reference", packer, true)->Arg(256)->Arg(16384);
  for (const auto& [name, backend] : devices()) {
    add_case("accumulation/" + name + "/fp32", accumulation, backend,
             name == "cuda" ? Device::cuda : Device::cpu);
  }
  add_case("accumulation/reference/fp32", reference_accumulation);
}

}  // namespace twinstep::testing

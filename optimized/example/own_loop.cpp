// Twinstep's packer, accumulator, ZeRO LAMB and FLOP counter in a LibTorch loop of one's own.

#include <twinstep/accumulator.h>
#include <twinstep/flop_counter.h>

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <iostream>
#include <random>

namespace {

constexpr int64_t kVocab = 64;
constexpr int64_t kWidth = 32;
constexpr int64_t kLongest = 48;
constexpr int kSteps = 60;

// One block with one attention head.
struct Model : torch::nn::Module {
  torch::nn::Embedding tokens = register_module("tokens", torch::nn::Embedding(kVocab, kWidth));
  torch::nn::Embedding places = register_module("places", torch::nn::Embedding(kLongest, kWidth));
  torch::nn::Linear qkv = register_module("qkv", torch::nn::Linear(kWidth, 3 * kWidth));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, kVocab));

  at::Tensor summed_loss(const twinstep::PackedBatch& batch) {
    at::Tensor x = tokens(batch.input_ids) + places(batch.positions);  // [tokens, width]
    const auto parts = qkv(x).chunk(3, -1);
    x = x + at::scaled_dot_product_attention(parts[0], parts[1], parts[2], batch.attention_mask());
    const at::Tensor logits = head(x.index_select(0, batch.target_rows));  // [targets, vocab]
    return at::cross_entropy_loss(logits, batch.target_ids, {}, at::Reduction::Sum);
  }
};

// Each counts upwards from a random token, for a random length.
std::vector<twinstep::Sequence> draw_documents(std::mt19937& random) {
  std::vector<twinstep::Sequence> documents(16);
  for (twinstep::Sequence& document : documents) {
    document.input_ids.resize(2 + random() % (kLongest - 1));
    auto next = static_cast<int64_t>(random());
    for (int64_t& id : document.input_ids) id = next++ % kVocab;
  }
  return documents;
}

}  // namespace

int main() try {
  at::manual_seed(1);
  std::mt19937 random(1);
  Model model;

  const twinstep::Packer packer{.micro_batch_tokens = 128};
  twinstep::ZeroLamb optimizer(model.named_parameters().pairs(),
                               {.clip_norm = 1.0, .stage = 2, .offload = true});
  twinstep::Accumulator accumulator(optimizer);
  twinstep::FlopCounter flops({.layers = 1,
                               .hidden_size = kWidth,
                               .query_size = kWidth,
                               .vocab_size = kVocab,
                               .block_matrices = model.qkv->weight.numel()});

  double loss = 0;
  for (int step = 1; step <= kSteps; ++step) {
    const std::vector<twinstep::PackedBatch> batches = packer.pack(draw_documents(random));
    loss = accumulator.run(batches, std::bind_front(&Model::summed_loss, &model)).value_or(loss);
    optimizer.step(/*lr=*/0.05 * (kSteps + 1 - step) / kSteps);
    for (const twinstep::PackedBatch& batch : batches) flops.add(batch);
    if (step == 1 || step % 10 == 0) {
      std::cout << "step " << step << "  loss " << loss << "  FLOPs " << flops.total() << "\n";
    }
  }
  return loss < 1 ? 0 : 1;  // guessing gives 4.2
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}

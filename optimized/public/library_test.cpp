#include <twinstep/accumulator.h>
#include <twinstep/flop_counter.h>

#include "harness/testing/fixtures.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>

namespace twinstep {
namespace {

using namespace twinstep::testing;

constexpr int64_t kVocab = 53;

ZeroLambOptions options_for(const ZeroSpec& zero = {}) {
  return {.lr = 0.05,
          .weight_decay = 0.1,
          .no_decay = {"bias"},
          .clip_norm = 0.1,
          .stage = zero.stage,
          .offload = zero.offload};
}

// Each row is the sum of the embeddings that it may attend to, so a wrong mask shows.
struct Model {
  explicit Model(at::ScalarType dtype = at::kFloat) {
    const auto values = [&](int64_t count, int64_t phase) {
      std::vector<double> all(count);
      for (int64_t i = 0; i < count; ++i)
        all[i] = 0.2 * std::sin(static_cast<double>(i * i + phase));
      return at::tensor(all).to(at::kFloat).to(dtype);
    };
    tensors = {{"embedding", values(kVocab * 7, 0).view({kVocab, 7})}, {"bias", values(kVocab, 1)}};
    for (auto& [name, tensor] : tensors) tensor = tensor.clone().requires_grad_();
  }

  NamedParameters parameters() const {
    NamedParameters all(tensors.begin(), tensors.end());
    all.emplace_back("head", tensors.at("embedding"));  // tied
    return all;
  }

  at::Tensor loss(const at::Tensor& rows, const at::Tensor& targets) const {
    const at::Tensor logits = rows.mm(tensors.at("embedding").t()).add(tensors.at("bias"));
    return at::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum);
  }

  at::Tensor operator()(const PackedBatch& batch) const {
    const at::Tensor rows = tensors.at("embedding").index_select(0, batch.input_ids);
    return loss(batch.attention_mask().type_as(rows).mm(rows).index_select(0, batch.target_rows),
                batch.target_ids);
  }

  TensorMap tensors;
};

std::vector<Sequence> documents_of(int step) {
  std::vector<Sequence> documents;  // the second step has fewer than there are ranks
  for (const Document& each : random_documents(step == 2 ? 2 : 9, 20, kVocab, step)) {
    documents.push_back({each.input_ids, each.labels});
  }
  return documents;
}

// In fp64, a document at a time, with the reference's LAMB.
TensorMap plainly_trained(int steps) {
  const OptimizerSpec spec{.lr = 0.05, .weight_decay = 0.1, .no_decay = {"bias"}, .clip_norm = 0.1};
  Model model(at::kDouble);
  std::map<std::string, reference::TensorStep> last;
  for (int step = 1; step <= steps; ++step) {
    double targets = 0;
    for (const Sequence& each : documents_of(step)) {
      const at::Tensor rows =
          model.tensors["embedding"].index_select(0, at::tensor(each.input_ids)).cumsum(0);
      model.loss(rows.slice(0, 0, -1), at::tensor(each.labels).slice(0, 1)).backward();
      targets += static_cast<double>(Document{each.input_ids, each.labels}.targets());
    }
    TensorMap gradient;
    for (const auto& [name, tensor] : model.tensors) gradient[name] = tensor.grad().div(targets);
    const double clip = reference::clip_factor(spec, reference::global_norm(gradient));
    for (auto& [name, w] : model.tensors) {
      if (step == 1) last[name] = {reference::first_slots(spec, w)};
      last[name] = reference::step_tensor(spec, name, step, spec.lr, w.detach(),
                                          gradient[name].mul(clip), last[name].slots);
      w = w.detach().add(last[name].change).requires_grad_();
    }
  }
  return model.tensors;
}

// Returns the last rank's state, having checked that every rank's model holds its weights.
ZeroLambState train(ZeroSpec zero, int first, int last, const ZeroLambState* resume = nullptr,
                    at::ScalarType dtype = at::kFloat) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto one_rank = [&](int rank) {
    const Model model(dtype);
    const ZeroLambOptions options = options_for(zero);
    // One store serves any number of optimizers.
    const auto earlier =
        std::make_shared<ZeroLamb>(Model().parameters(), options, Peers{store, rank, zero.ranks});
    auto optimizer = std::make_shared<ZeroLamb>(model.parameters(), options,
                                                Peers{store, rank, zero.ranks}, resume);
    for (int step = first; step <= last; ++step) {
      Accumulator(*optimizer).run(Packer{24, rank, zero.ranks}.pack(documents_of(step)), model);
      EXPECT_TRUE(optimizer->step());
    }
    ZeroLambState state = optimizer->state();
    for (const auto& [name, w] : model.tensors) EXPECT_TRUE(w.equal(state.weights[name].to(dtype)));
    return std::pair{state, optimizer};  // which stays connected until all are done
  };
  std::vector<std::shared_future<decltype(one_rank(0))>> ranks(zero.ranks);
  for (int rank = 0; rank < zero.ranks; ++rank)
    ranks[rank] = std::async(std::launch::async, one_rank, rank);
  for (const auto& rank : ranks) rank.get();
  return ranks.back().get().first;
}

void expect_near(const ZeroLambState& state, const TensorMap& truth, double tolerance) {
  ASSERT_EQ(state.weights.size(), truth.size());
  for (const auto& [name, w] : truth) {
    EXPECT_LT(w.sub(state.weights.at(name)).norm().div(w.norm()).item<double>(), tolerance) << name;
  }
}

TEST(Library, TrainsAsAPlainLoopDoesOnAnyRanksAndStage) {
  const TensorMap truth = plainly_trained(3);
  for (const ZeroSpec zero : {ZeroSpec{1, 0}, {1, 2, true}, {2, 0}, {2, 1, true}, {3, 2}}) {
    expect_near(train(zero, 1, 3), truth, 1e-5);
  }
  expect_near(train({2, 1}, 1, 3, nullptr, at::kBFloat16), truth, 0.03);  // they move by 0.12
}

TEST(Library, ResumesOnOtherRanks) {
  const ZeroLambState saved = train({3, 2}, 1, 2);
  expect_near(train({2, 1}, 3, 3, &saved), plainly_trained(3), 1e-5);
}

TEST(Library, AStepWithoutTargetsOrAFiniteGradientMovesNothing) {
  const Model model;
  ZeroLamb optimizer(model.parameters(), options_for());
  Accumulator accumulator(optimizer);
  EXPECT_THROW(optimizer.step(), std::logic_error);
  EXPECT_FALSE(accumulator.run(Packer{}.pack(std::vector<Sequence>{{{5}}}), model));
  EXPECT_FALSE(optimizer.step());
  accumulator.run(Packer{}.pack(documents_of(1)),
                  [&](const PackedBatch& batch) { return model(batch).mul(INFINITY); });
  EXPECT_FALSE(optimizer.step());
  EXPECT_EQ(optimizer.state().updates, 0);
  EXPECT_TRUE(model.tensors.at("bias").equal(Model().tensors["bias"]));
}

TEST(Library, RefusesWhatItCannotDo) {
  using Documents = std::vector<Sequence>;
  EXPECT_THROW(Packer{2}.pack(Documents{{{1, 2, 3}}}), std::invalid_argument);
  EXPECT_THROW(Packer{}.pack(Documents{{{1, 2}, {1}}}), std::invalid_argument);
  EXPECT_THROW(ZeroLamb(Model().parameters(), {.stage = 3}), std::invalid_argument);
  EXPECT_THROW(ZeroLamb(Model().parameters(), {.variant = "adam"}), std::invalid_argument);
  EXPECT_THROW(ZeroLamb(Model(at::kHalf).parameters(), {}), std::invalid_argument);
  const ZeroLambState empty;
  EXPECT_THROW(ZeroLamb(Model().parameters(), {}, {}, &empty), std::invalid_argument);
}

TEST(Library, CountsGpt2AsTheManualDoes) {
  FlopCounter counter({.layers = 12,
                       .hidden_size = 768,
                       .query_size = 768,
                       .vocab_size = 50257,
                       .block_matrices = int64_t{12} * 12 * 768 * 768});
  const std::vector<Sequence> two(2, {std::vector<int64_t>(1024)});
  for (const PackedBatch& batch : Packer{4096}.pack(two)) counter.add(batch);
  EXPECT_EQ(counter.total(), std::to_string(2 * 816'787'901'952));
}

}  // namespace
}  // namespace twinstep

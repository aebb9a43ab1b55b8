#include "harness/input/data/dataset.h"
#include "harness/testing/thread_ranks.h"
#include "optimized/packing/merged_targets.h"
#include "optimized/packing/prefixes.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

// Each begins as an earlier one does, or is all of one, and has labels of its own.
std::vector<Document> random_tree(std::mt19937_64& random, int64_t count, int64_t longest) {
  std::vector<Document> documents;
  for (int64_t i = 0; i < count; ++i) {
    std::vector<int64_t> ids;
    if (i > 0 && pick(random, 0, 4) > 0) ids = documents[pick(random, 0, i - 1)].input_ids;
    if (pick(random, 0, 3) > 0) ids.resize(pick(random, 0, std::ssize(ids)));
    const int64_t length = pick(random, std::max<int64_t>(std::ssize(ids), 1), longest);
    while (std::ssize(ids) < length && (ids.empty() || pick(random, 0, 19) > 0))
      ids.push_back(pick(random, 0, 40));
    Document& document = documents.emplace_back(Document{.input_ids = ids, .labels = ids});
    for (int64_t& label : document.labels) {
      if (pick(random, 0, 2) == 0) label = pick(random, 0, 1) == 0 ? kIgnoredLabel : 7;
    }
    document.labels[0] = kIgnoredLabel;
  }
  return documents;
}

int64_t distinct_beginnings(const std::vector<Document>& documents) {
  std::set<std::vector<int64_t>> beginnings;
  for (const Document& document : documents) {
    for (int64_t end = 1; end <= document.length(); ++end)
      beginnings.insert(document.slice(0, end).input_ids);
  }
  return std::ssize(beginnings);
}

std::vector<Document> groups_of(int64_t groups, int64_t size, int64_t prompt, int64_t answer) {
  std::vector<Document> documents;
  for (int64_t i = 0; i < groups * size; ++i) {
    std::vector<int64_t> ids(prompt, 1 + i % groups);
    ids[0] = 0;  // as every text begins with the same token
    ids.resize(prompt + answer, 20 + i / groups);
    documents.push_back({ids, ids});
  }
  return documents;
}

// The rows of each micro-batch of each rank.
std::vector<std::vector<int64_t>> rows_of(const std::vector<Document>& documents, int ranks,
                                          int64_t micro_batch_tokens) {
  TrainingSpec spec = small_training("llama");
  spec.zero.ranks = ranks;
  spec.batch.micro_batch_tokens = micro_batch_tokens;
  std::vector<std::vector<int64_t>> rows(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    MicroBatchStream stream(documents, spec, rank);
    while (const auto batch = stream.next()) rows[rank].push_back(std::ssize(batch->tokens));
  }
  return rows;
}

TEST(Trees, HoldEveryDocumentAndEachBeginningOnceWithinTheBudget) {
  std::mt19937_64 random(1);
  TrainingSpec spec = small_training("llama");
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Document> documents = random_tree(random, pick(random, 1, 24), 20);
    spec.zero.ranks = static_cast<int>(pick(random, 1, 5));
    spec.batch.micro_batch_tokens = pick(random, 20, 90);
    std::vector<Document> found;
    for (int rank = 0; rank < spec.zero.ranks; ++rank) {
      MicroBatchStream stream(documents, spec, rank);
      while (const auto batch = stream.next()) {
        const std::vector<Document> own = unpack(*batch, {});
        ASSERT_EQ(batch->tokens.size(), distinct_beginnings(own)) << trial;
        ASSERT_LE(batch->tokens.size(), spec.batch.micro_batch_tokens) << trial;
        found.insert(found.end(), own.begin(), own.end());
      }
    }
    for (auto* each : {&found, &documents}) std::ranges::sort(*each, std::less());
    ASSERT_EQ(found, documents) << trial;
  }
}

TEST(Trees, KeepGroupsTogetherAndRanksEven) {
  using Rows = std::vector<int64_t>;
  // A group takes 40 + 8 * 5 rows.
  EXPECT_THAT(rows_of(groups_of(4, 8, 40, 5), 2, 80), ::testing::Each(Rows{80, 80}));
  EXPECT_THAT(rows_of(groups_of(4, 8, 40, 5), 2, 159), ::testing::Each(Rows{159}));
  // One that is too large for a rank or a micro-batch is cut, and each part has the prompt once.
  EXPECT_THAT(rows_of(groups_of(1, 8, 40, 5), 2, 80), ::testing::Each(Rows{60}));
  EXPECT_THAT(rows_of(groups_of(1, 8, 40, 5), 1, 60), ElementsAre(Rows{60, 60}));
  EXPECT_THAT(rows_of(groups_of(3, 8, 40, 5), 2, 200), ::testing::Each(Rows{139}));
}

TEST(Trees, TargetsThatAskTheSameOfARowAreOne) {
  const std::vector<Document> documents{
      {{1, 2, 3}, {1, 2, 3}}, {{1, 2, 3}, {1, kIgnoredLabel, 3}}, {{1, 2, 4}, {1, 2, 4}}};
  const MicroBatch batch = make_micro_batch(documents, {0, 1, 2}, {Weighting::sequence}, {});
  EXPECT_THAT(batch.tokens, ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(batch.positions, ElementsAre(0, 1, 2, 2));
  const MergedTargets merged(batch);
  EXPECT_THAT(merged.rows, ElementsAre(0, 1, 1));
  EXPECT_THAT(merged.ids, ElementsAre(2, 3, 4));
  EXPECT_THAT(merged.weights, ElementsAre(1, 1.5, 0.5));
}

TEST(Trees, TrainAsTheirDocumentsAloneInEveryFamily) {
  std::mt19937_64 random(2);
  int turn = 0;
  for (const std::string& family : trained_families()) {
    for (const Device device : {Device::cpu, Device::emulated}) {
      SCOPED_TRACE(family + " on " + name_of(device));
      TrainingSpec spec = small_training(family, static_cast<Precision>(++turn % 3));
      spec.steps = 2;
      spec.device = device;
      spec.recompute = turn % 4 < 2;
      spec.fused_kernels = turn % 5 != 0;
      spec.zero = {.ranks = 1 + turn / 2 % 2, .stage = turn / 3 % 4};
      spec.batch = {.documents = 12, .micro_batch_tokens = 60};
      spec.objective.weighting = turn % 4 == 1 ? Weighting::sequence : Weighting::token;
      EXPECT_EQ(judge_optimized(spec, DocumentList(random_tree(random, 24, 30))), "");
    }
  }
}

// They have more targets than rows, and so than the workspace was planned for.
TEST(Trees, TakeRolloutsWhoseSharedTokensAreTargets) {
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    TrainingSpec spec = small_training("llama", precision);
    spec.objective.loss = Loss::policy_gradient;
    spec.batch = {.documents = 40, .micro_batch_tokens = 64};
    const DataSpec data{.masking = Masking::none,
                        .max_length = 32,
                        .group_size = 40,
                        .prompt_length = 30,
                        .rollouts = true};
    EXPECT_EQ(judge_optimized(spec, *seeded_dataset(data, spec.model.vocab_size, 1)), "");
  }
}

}  // namespace
}  // namespace twinstep::optimized

#include "optimized/packing/packer.h"

#include "harness/testing/fixtures.h"
#include "optimized/packing/best_fit.h"
#include "optimized/packing/data_cursor.h"
#include "optimized/packing/micro_batch.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

std::vector<int64_t> random_lengths(std::mt19937_64& random, int64_t capacity) {
  std::vector<int64_t> lengths(pick(random, 0, 60));
  const int64_t longest = pick(random, 1, capacity);
  for (int64_t& length : lengths) length = pick(random, 1, longest);
  return lengths;
}

// Best-fit decreasing by its definition. Returns the room that is left in each row.
std::multiset<int64_t> one_by_one(std::vector<int64_t> lengths, int64_t capacity) {
  std::ranges::sort(lengths, std::greater());
  std::multiset<int64_t> rooms;
  for (const int64_t length : lengths) {
    const auto tightest = rooms.lower_bound(length);
    const int64_t room = tightest == rooms.end() ? capacity : rooms.extract(tightest).value();
    rooms.insert(room - length);
  }
  return rooms;
}

TEST(BestFit, PlacesEachDocumentOnceAndAsTheDefinitionDoes) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t capacity = pick(random, 1, 50);
    const auto lengths = random_lengths(random, capacity);
    std::multiset<int64_t> rooms;
    std::vector<int> placed(lengths.size());
    for (const auto& row : best_fit_rows(lengths, capacity)) {
      int64_t room = capacity;
      for (const size_t i : row) {
        room -= lengths[i];
        ++placed[i];
      }
      rooms.insert(room);
    }
    ASSERT_THAT(placed, ::testing::Each(1)) << trial;
    ASSERT_EQ(rooms, one_by_one(lengths, capacity)) << trial;
  }
}

TEST(BestFit, TakesCountsFarBeyondMemory) {
  constexpr int64_t kMany = 1'000'000'000'000;
  const auto patterns = best_fit_patterns({{3, kMany}, {7, kMany}}, 10);
  ASSERT_EQ(patterns.size(), 1);
  EXPECT_EQ(patterns[0].rows, kMany);
}

TEST(BestFit, RefusesWhatCannotFit) { EXPECT_THROW(best_fit_patterns({{11, 1}}, 10), c10::Error); }

TEST(PackStep, DealsEveryDocumentOnceEvenlyAndWithinTheTokenBudget) {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const BatchSpec batch{.micro_batch_tokens = pick(random, 1, 50), .packing = trial % 2 == 0};
    const auto ranks = static_cast<int>(pick(random, 1, 9));
    std::vector<PackItem> items;
    double costliest = 0;
    for (const int64_t length : random_lengths(random, batch.micro_batch_tokens)) {
      items.push_back({length, static_cast<double>(length * pick(random, 1, 3))});
      costliest = std::max(costliest, items.back().cost);
    }

    std::vector<int> placed(items.size());
    std::vector<double> loads;
    for (const std::vector<Pack>& packs : pack_step(items, batch, ranks)) {
      double& load = loads.emplace_back();
      for (const Pack& pack : packs) {
        int64_t tokens = 0;
        int64_t longest = 0;
        for (const size_t i : pack) {
          ++placed[i];
          load += items[i].cost;
          tokens += items[i].length;
          longest = std::max(longest, items[i].length);
        }
        ASSERT_GT(tokens, 0) << trial;
        ASSERT_LE(batch.packing ? tokens : longest * std::ssize(pack), batch.micro_batch_tokens)
            << trial;
      }
    }
    ASSERT_EQ(loads.size(), ranks);
    ASSERT_THAT(placed, ::testing::Each(1)) << trial;
    ASSERT_LE(std::ranges::max(loads) - std::ranges::min(loads), costliest) << trial;
  }
}

TEST(MicroBatch, KeepsPositionsAndLabelsWithinEachDocument) {
  const std::vector<Document> documents{
      {{1, 2, 3}, {1, 2, 3}}, {{4}, {4}}, {{5, 6, 7}, {5, kIgnoredLabel, 9}}};
  const MicroBatch batch = make_micro_batch(documents, {0, 1, 2}, {Weighting::sequence}, {});
  EXPECT_THAT(batch.tokens, ElementsAre(1, 2, 3, 4, 5, 6, 7));
  EXPECT_THAT(batch.positions, ElementsAre(0, 1, 2, 0, 0, 1, 2));
  EXPECT_THAT(batch.bounds, ElementsAre(0, 3, 4, 7));
  EXPECT_THAT(batch.target_rows, ElementsAre(0, 1, 5));
  EXPECT_THAT(batch.target_ids, ElementsAre(2, 3, 9));
  EXPECT_THAT(batch.target_weights, ElementsAre(0.5, 0.5, 1));
  EXPECT_EQ(batch.denominator, 2);
}

TEST(DataCursor, EndsAnEpochWithAShortStepAndResumesAnywhere) {
  const DocumentList corpus(random_documents(10, 30, 50));
  const TrainingSpec spec{.shuffle = true, .batch = {.documents = 4}};
  DataCursor cursor(corpus, spec);
  std::vector<std::vector<Document>> steps;
  int64_t taken = 0;
  for (const size_t expected : {4, 4, 2, 4, 4, 2}) {
    steps.push_back(cursor.next());
    EXPECT_EQ(steps.back().size(), expected);
    EXPECT_EQ(DataCursor(corpus, spec, taken).next(), steps.back());
    taken += std::ssize(steps.back());
  }
  EXPECT_NE(steps[0], steps[3]) << "each epoch has its own order";
}

}  // namespace
}  // namespace twinstep::optimized

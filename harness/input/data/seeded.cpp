#include "harness/input/data/dataset.h"
#include "harness/spec/random.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

constexpr int64_t kDefaultRecords = 1024;
constexpr int64_t kMostCounted = 200'000;
constexpr int64_t kShortest = 2;
constexpr int64_t kCommonTokens = 64;  // few enough to learn in some dozen steps

class SeededDataset final : public Dataset {
 public:
  SeededDataset(const DataSpec& spec, int64_t vocab_size, int64_t seed)
      : min_length_(spec.min_length.value_or(kShortest)),
        max_length_(spec.max_length),
        masking_(spec.masking),
        vocab_size_(vocab_size),
        seed_(seed) {
    report_.records = report_.documents = spec.limit.value_or(kDefaultRecords);
  }

  int64_t size() const override { return report_.documents; }

  // Each length costs the seeding of an engine, so they are drawn only when asked for.
  const DataReport& report() const override {
    if (report_.tokens > 0) return report_;
    const int64_t counted = std::min(size(), kMostCounted);
    for (int64_t index = 0; index < counted; ++index) {
      auto random = stream(index);
      report_.tokens += draw_length(random);
    }
    if (counted < size()) {
      const double mean = static_cast<double>(report_.tokens) / static_cast<double>(counted);
      report_.tokens = std::llround(mean * static_cast<double>(size()));
      report_.sampled = counted;
    }
    return report_;
  }

  std::string fingerprint() const override {
    return fmt::format("seeded/1 {} {} {} {} {}{}", seed_, size(), min_length_, max_length_,
                       vocab_size_, masking_ == Masking::prompts ? "" : " " + name_of(masking_));
  }

  // Nine times in ten, a token follows from the one before by a fixed rule.
  Document document(int64_t index) const override {
    auto random = stream(index);
    Document document{.input_ids = std::vector<int64_t>(draw_length(random))};
    int64_t token = random_below(random, vocab_size_);
    for (int64_t& id : document.input_ids) {
      id = token;
      const int64_t by_rule = (5 * token + 3) % std::min(vocab_size_, kCommonTokens);
      token = random_below(random, 10) > 0 ? by_rule : random_below(random, vocab_size_);
    }
    document.labels = document.input_ids;
    const bool chosen = random_below(random, 2) == 0;
    if (chosen && masking_ == Masking::prompts) {
      std::fill_n(document.labels.begin(), random_below(random, document.length()), kIgnoredLabel);
    } else if (masking_ == Masking::all || (chosen && masking_ == Masking::documents)) {
      std::ranges::fill(document.labels, kIgnoredLabel);
    }
    return document;
  }

 private:
  std::mt19937_64 stream(int64_t index) const {
    return random_stream(seed_, RandomUse::documents, index);
  }

  // A Pareto tail: the median is 24 tokens above the shortest, and one in a hundred 700 above.
  int64_t draw_length(std::mt19937_64& random) const {
    const double extra = 48 * (std::pow(random_fraction(random), -0.6) - 1);
    return std::min(min_length_ + static_cast<int64_t>(extra), max_length_);
  }

  int64_t min_length_;
  int64_t max_length_;
  Masking masking_;
  int64_t vocab_size_;
  int64_t seed_;
  mutable DataReport report_;
};

}  // namespace

std::unique_ptr<Dataset> seeded_dataset(const DataSpec& spec, int64_t vocab_size, int64_t seed) {
  return std::make_unique<SeededDataset>(spec, vocab_size, seed);
}

}  // namespace twinstep

#include "harness/input/data/dataset.h"
#include "harness/spec/random.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace twinstep {
namespace {

constexpr int64_t kDefaultRecords = 1024;
constexpr int64_t kMostCounted = 200'000;
constexpr int64_t kShortest = 2;
constexpr int64_t kCommonTokens = 64;  // few enough to learn in some dozen steps

class SeededDataset final : public Dataset {
 public:
  SeededDataset(const DataSpec& spec, int64_t vocab_size, int64_t seed)
      : min_length_(spec.min_length.value_or(spec.prompt_length + kShortest)),
        max_length_(spec.max_length),
        masking_(spec.masking),
        group_size_(spec.group_size),
        prompt_length_(spec.prompt_length),
        rollouts_(spec.rollouts),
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
    return fmt::format(
        "seeded/1 {} {} {} {} {}{}{}", seed_, size(), min_length_, max_length_, vocab_size_,
        masking_ == Masking::prompts ? "" : " " + name_of(masking_),
        prompt_length_ == 0 ? "" : fmt::format(" {}x{}", group_size_, prompt_length_));
  }

  Document document(int64_t index) const override {
    auto random = stream(index);
    Document document{.input_ids = std::vector<int64_t>(draw_length(random))};
    const std::span<int64_t> ids = document.input_ids;
    const int64_t prompt = std::min(prompt_length_, document.length());
    if (prompt > 0) {
      auto of_group = random_stream(seed_, RandomUse::prompts, index / group_size_);
      draw_tokens(of_group, random_below(of_group, vocab_size_), ids.first(prompt));
    }
    // Answers follow from their prompt, so some agree for a while, as sampled ones do.
    draw_tokens(
        random,
        prompt > 0 ? next_token(random, ids[prompt - 1]) : random_below(random, vocab_size_),
        ids.subspan(prompt));

    document.labels = document.input_ids;
    const bool chosen = random_below(random, 2) == 0;
    if (masking_ == Masking::prompts && (chosen || prompt > 0)) {
      std::fill_n(document.labels.begin(),
                  prompt > 0 ? prompt : random_below(random, document.length()), kIgnoredLabel);
    } else if (masking_ == Masking::all || (chosen && masking_ == Masking::documents)) {
      std::ranges::fill(document.labels, kIgnoredLabel);
    }
    if (rollouts_) draw_rollout(random, document);
    return document;
  }

 private:
  // Nine times in ten, a token follows from the one before by a fixed rule.
  int64_t next_token(std::mt19937_64& random, int64_t token) const {
    const int64_t by_rule = (5 * token + 3) % std::min(vocab_size_, kCommonTokens);
    return random_below(random, 10) > 0 ? by_rule : random_below(random, vocab_size_);
  }

  void draw_tokens(std::mt19937_64& random, int64_t token, std::span<int64_t> ids) const {
    for (int64_t& id : ids) {
      id = token;
      token = next_token(random, token);
    }
  }

  // An advantage is 0 one time in eight. Three documents in four have old probabilities, which lie
  // so near an untrained model's that some ratios are clipped and others not.
  void draw_rollout(std::mt19937_64& random, Document& document) const {
    if (random_below(random, 8) > 0)
      document.advantage = static_cast<float>(3 * random_fraction(random) - 1.5);
    if (random_below(random, 4) == 0) return;
    document.old_log_probs.resize(document.targets());
    for (float& each : document.old_log_probs) {
      each = static_cast<float>(
          std::min(0.6 * random_fraction(random) - 0.3 - std::log(vocab_size_), 0.0));
    }
  }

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
  int64_t group_size_;
  int64_t prompt_length_;
  bool rollouts_;
  int64_t vocab_size_;
  int64_t seed_;
  mutable DataReport report_;
};

}  // namespace

std::unique_ptr<Dataset> seeded_dataset(const DataSpec& spec, int64_t vocab_size, int64_t seed) {
  return std::make_unique<SeededDataset>(spec, vocab_size, seed);
}

}  // namespace twinstep

#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace twinstep {

inline constexpr int64_t kIgnoredLabel = -100;

/// One training example. Labels are aligned with the inputs, as in Hugging Face: position i is
/// trained to predict labels[i + 1], so the first label is never a target.
struct Document {
  std::vector<int64_t> input_ids;
  std::vector<int64_t> labels;

  // For `policy_gradient`.
  float advantage = 0;
  std::vector<float> old_log_probs;  // [targets]; without them every ratio is 1
  /// [targets], in a step's record: whose ratio the trainer found beyond its bound. There the
  /// gradient jumps, and rounding may decide the side, so the reference is given this one.
  std::vector<bool> clipped;

  int64_t length() const { return static_cast<int64_t>(input_ids.size()); }
  int64_t targets() const;
  /// From `first` on, at most `most` tokens.
  Document slice(int64_t first, int64_t most) const;

  friend auto operator<=>(const Document&, const Document&) = default;
};

/// The documents of a run, by index.
class Corpus {
 public:
  virtual ~Corpus() = default;
  virtual int64_t size() const = 0;
  virtual Document document(int64_t index) const = 0;
};

/// The order in which an epoch visits a corpus: a definition that both trainers follow.
class EpochOrder {
 public:
  EpochOrder() = default;
  EpochOrder(int64_t size, bool shuffle, int64_t seed, int64_t epoch);

  int64_t operator[](int64_t place) const { return shuffled_.empty() ? place : shuffled_[place]; }

 private:
  std::vector<int64_t> shuffled_;
};

}  // namespace twinstep

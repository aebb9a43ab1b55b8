#include "harness/spec/document.h"

#include "harness/spec/random.h"

#include <algorithm>
#include <numeric>

namespace twinstep {

namespace {

// Among the first `end` labels.
int64_t targets_before(const std::vector<int64_t>& labels, int64_t end) {
  if (end == 0) return 0;
  return std::count_if(labels.begin() + 1, labels.begin() + end,
                       [](int64_t label) { return label != kIgnoredLabel; });
}

}  // namespace

int64_t Document::targets() const { return targets_before(labels, std::ssize(labels)); }

Document Document::slice(int64_t first, int64_t most) const {
  const int64_t end = std::min(first + most, length());
  Document piece{.input_ids = {input_ids.begin() + first, input_ids.begin() + end},
                 .labels = {labels.begin() + first, labels.begin() + end},
                 .advantage = advantage};
  if (!old_log_probs.empty()) {
    const auto own = old_log_probs.begin() + targets_before(labels, first + 1);
    piece.old_log_probs.assign(own, own + piece.targets());
  }
  return piece;
}

EpochOrder::EpochOrder(int64_t size, bool shuffle, int64_t seed, int64_t epoch) {
  if (!shuffle) return;
  shuffled_.resize(size);
  std::iota(shuffled_.begin(), shuffled_.end(), 0);
  // Not std::shuffle, whose result differs between standard libraries.
  auto random = random_stream(seed, RandomUse::shuffle, epoch);
  for (int64_t i = size - 1; i > 0; --i)
    std::swap(shuffled_[i], shuffled_[random_below(random, i + 1)]);
}

}  // namespace twinstep

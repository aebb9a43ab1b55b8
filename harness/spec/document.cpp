#include "harness/spec/document.h"

#include "harness/spec/random.h"

#include <algorithm>
#include <numeric>

namespace twinstep {

int64_t Document::targets() const {
  if (labels.empty()) return 0;
  return std::count_if(labels.begin() + 1, labels.end(),
                       [](int64_t label) { return label != kIgnoredLabel; });
}

std::vector<int64_t> epoch_order(int64_t size, bool shuffle, int64_t seed, int64_t epoch) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  if (shuffle) {
    // Not std::shuffle, whose result differs between standard libraries.
    auto random = random_stream(seed, RandomUse::shuffle, epoch);
    for (int64_t i = size - 1; i > 0; --i) std::swap(order[i], order[random_below(random, i + 1)]);
  }
  return order;
}

}  // namespace twinstep

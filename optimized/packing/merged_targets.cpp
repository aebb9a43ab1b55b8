#include "optimized/packing/merged_targets.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

namespace twinstep::optimized {

MergedTargets::MergedTargets(const MicroBatch& batch) : of_target(batch.target_rows.size()) {
  const auto key_of = [&](size_t i) {
    return std::tuple(batch.target_rows[i], batch.target_ids[i],
                      batch.rollouts.empty() ? 0 : std::bit_cast<uint64_t>(batch.rollouts[i]));
  };
  std::vector<size_t> order(of_target.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, key_of);

  double weight = 0;
  for (size_t place = 0; place < order.size(); ++place) {
    const size_t i = order[place];
    if (place == 0 || key_of(i) != key_of(order[place - 1])) {
      rows.push_back(batch.target_rows[i]);
      ids.push_back(batch.target_ids[i]);
      if (!batch.rollouts.empty()) rollouts.push_back(batch.rollouts[i]);
      weights.emplace_back();
      weight = 0;
    }
    weight += batch.target_weights[i];
    weights.back() = static_cast<float>(weight);
    of_target[i] = std::ssize(rows) - 1;
  }
  std::ranges::unique_copy(rows, std::back_inserter(distinct_rows));
}

}  // namespace twinstep::optimized

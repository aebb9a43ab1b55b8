#include "optimized/packing/packer.h"

#include "optimized/packing/best_fit.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace twinstep::optimized {
namespace {

// The costliest document first, each to the rank with the least so far. No two ranks then differ
// by more than one document's cost.
std::vector<Pack> deal(std::span<const PackItem> items, int ranks) {
  Pack order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return items[i].cost; });

  std::vector<Pack> shares(ranks);
  std::vector<double> loads(ranks);
  for (const size_t i : order) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += items[i].cost;
    shares[lightest - loads.begin()].push_back(i);
  }
  return shares;
}

std::vector<Pack> packed_rows(std::span<const PackItem> items, const Pack& share, int64_t tokens) {
  std::vector<int64_t> lengths;
  for (const size_t i : share) lengths.push_back(items[i].length);
  std::vector<Pack> packs = best_fit_rows(lengths, tokens);
  for (Pack& pack : packs) {
    for (size_t& i : pack) i = share[i];
  }
  // From stage 2 the ranks meet in every micro-batch, so like should run beside like.
  std::ranges::stable_sort(packs, std::greater(), [&](const Pack& pack) {
    double cost = 0;
    for (const size_t i : pack) cost += items[i].cost;
    return cost;
  });
  return packs;
}

// In the data's order, as many rows as fit when each is padded to the longest.
std::vector<Pack> padded_rows(std::span<const PackItem> items, Pack share, int64_t tokens) {
  std::ranges::sort(share);
  std::vector<Pack> packs;
  int64_t longest = 0;
  for (const size_t i : share) {
    longest = std::max(longest, items[i].length);
    if (packs.empty() || longest * (std::ssize(packs.back()) + 1) > tokens) {
      packs.emplace_back();
      longest = items[i].length;
    }
    packs.back().push_back(i);
  }
  return packs;
}

}  // namespace

std::vector<std::vector<Pack>> pack_step(std::span<const PackItem> items, const BatchSpec& batch,
                                         int ranks) {
  std::vector<std::vector<Pack>> packs;
  for (const Pack& share : deal(items, ranks)) {
    packs.push_back(batch.packing ? packed_rows(items, share, batch.micro_batch_tokens)
                                  : padded_rows(items, share, batch.micro_batch_tokens));
  }
  return packs;
}

}  // namespace twinstep::optimized

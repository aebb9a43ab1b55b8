#include "optimized/packing/packer.h"

#include "optimized/packing/best_fit.h"
#include "optimized/packing/dealing.h"

#include <algorithm>
#include <functional>

namespace twinstep::optimized {
namespace {

/// Documents that go into one micro-batch, and the rows that they take there.
struct Bundle {
  int64_t rows = 0;
  Pack documents;
};

/// A beginning of `depth` tokens, and the bundles that have it.
struct Fork {
  int64_t depth = 0;
  std::vector<Bundle> bundles;

  // Best-fit decreasing, of what follows the beginning, into the room that it leaves.
  std::vector<Bundle> joined(int64_t capacity) {
    const auto ended = std::ranges::stable_partition(
        bundles, [&](const Bundle& bundle) { return bundle.rows > depth; });
    std::vector<int64_t> lengths;
    for (auto each = bundles.begin(); each != ended.begin(); ++each)
      lengths.push_back(each->rows - depth);
    std::vector<std::vector<size_t>> rows = best_fit_rows(lengths, capacity - depth);
    if (rows.empty() && !ended.empty()) rows.emplace_back();
    for (size_t i = lengths.size(); i < bundles.size(); ++i) rows[0].push_back(i);

    std::vector<Bundle> all(rows.size(), {.rows = depth});
    for (size_t row = 0; row < rows.size(); ++row) {
      for (const size_t i : rows[row]) {
        all[row].rows += bundles[i].rows - depth;
        std::ranges::copy(bundles[i].documents, std::back_inserter(all[row].documents));
      }
    }
    return all;
  }
};

// Joins bundles at each fork, from the leaves to the root, so those that share most meet first.
std::vector<Bundle> bundles_of(std::span<const PackItem> items, int64_t capacity) {
  std::vector<Fork> path(1);
  for (size_t i = 0; i < items.size(); ++i) {
    path.push_back({items[i].length, {{items[i].length, {i}}}});
    const int64_t next = i + 1 < items.size() ? items[i + 1].shared : 0;
    while (path.back().depth > next) {
      std::vector<Bundle> done = path.back().joined(capacity);
      path.pop_back();
      if (path.back().depth < next) path.push_back({.depth = next});
      std::ranges::move(done, std::back_inserter(path.back().bundles));
    }
  }
  return path[0].joined(capacity);
}

std::vector<Pack> packed_rows(std::span<const PackItem> items, const Pack& share,
                              const BatchSpec& batch) {
  const std::vector<PackItem> own = items_of(items, share);
  // Bundles that share only a few tokens may be too bulky to fill the micro-batches.
  std::vector<Bundle> bundles = bundles_of(own, batch.micro_batch_tokens);
  std::vector<Bundle> of_groups = bundles_of(in_groups(own), batch.micro_batch_tokens);
  if (of_groups.size() < bundles.size()) bundles = std::move(of_groups);

  std::vector<Pack> packs;
  for (Bundle& bundle : bundles) {
    Pack& pack = packs.emplace_back(std::move(bundle.documents));
    for (size_t& i : pack) i = share[i];
    if (batch.share_prefixes) std::ranges::sort(pack);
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
std::vector<Pack> padded_rows(std::span<const PackItem> items, const Pack& share, int64_t tokens) {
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
    packs.push_back(batch.packing ? packed_rows(items, share, batch)
                                  : padded_rows(items, share, batch.micro_batch_tokens));
  }
  return packs;
}

}  // namespace twinstep::optimized

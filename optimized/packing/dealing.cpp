#include "optimized/packing/dealing.h"

#include <algorithm>
#include <functional>

namespace twinstep::optimized {
namespace {

// Two documents are of one group if they share 1 / kGroupShare of the shorter. Nearly all share a
// first token, or a few, and those must not tie the whole step together.
constexpr int64_t kGroupShare = 8;
constexpr int kBisections = 30;

double cost_of(std::span<const PackItem> items, const Pack& share) {
  double cost = 0;
  for (const PackItem& item : items_of(items, share)) cost += item.cost - item.shared_cost;
  return cost;
}

// The costliest group first, each to the rank with the least so far. No two ranks then differ by
// more than one group's cost.
std::vector<Pack> deal_groups(std::span<const PackItem> grouped, int ranks) {
  struct Group {
    Pack members;
    double cost = 0;
  };
  std::vector<Group> groups;
  for (size_t i = 0; i < grouped.size(); ++i) {
    if (grouped[i].shared == 0) groups.emplace_back();
    groups.back().members.push_back(i);
    groups.back().cost += grouped[i].cost - grouped[i].shared_cost;
  }
  std::ranges::stable_sort(groups, std::greater(), &Group::cost);

  std::vector<Pack> shares(ranks);
  std::vector<double> loads(ranks);
  for (const Group& group : groups) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += group.cost;
    std::ranges::copy(group.members, std::back_inserter(shares[lightest - loads.begin()]));
  }
  for (Pack& share : shares) std::ranges::sort(share);
  return shares;
}

// Cuts the items, in their order, wherever a share would cost more than `limit`.
std::vector<Pack> cut_at(std::span<const PackItem> items, double limit) {
  std::vector<Pack> shares;
  double load = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    load += items[i].cost - items[i].shared_cost;
    if (shares.empty() || load > limit) {
      shares.emplace_back();
      load = items[i].cost;
    }
    shares.back().push_back(i);
  }
  return shares;
}

// Each cut parts at most one group, whose beginning both sides then compute.
std::vector<Pack> cut_evenly(std::span<const PackItem> items, int ranks) {
  double low = 0;
  double high = 1;
  for (const PackItem& item : items) high += item.cost;
  for (int i = 0; i < kBisections; ++i) {
    const double middle = (low + high) / 2;
    (std::ssize(cut_at(items, middle)) <= ranks ? high : low) = middle;
  }
  std::vector<Pack> shares = cut_at(items, high);
  shares.resize(ranks);
  return shares;
}

}  // namespace

// In tree order, two documents share the least that any neighbours between them do.
std::vector<PackItem> items_of(std::span<const PackItem> items, const Pack& share) {
  std::vector<PackItem> own;
  for (size_t place = 0; place < share.size(); ++place) {
    PackItem& item = own.emplace_back(items[share[place]]);
    if (place == 0) {
      item = {item.length, item.cost};
      continue;
    }
    for (size_t i = share[place - 1] + 1; i < share[place] && item.shared > 0; ++i) {
      if (items[i].shared < item.shared)
        item = {item.length, item.cost, items[i].shared, items[i].shared_cost};
    }
  }
  return own;
}

std::vector<PackItem> in_groups(std::span<const PackItem> items) {
  std::vector<PackItem> grouped(items.begin(), items.end());
  for (size_t i = 1; i < items.size(); ++i) {
    if (items[i].shared * kGroupShare < std::min(items[i - 1].length, items[i].length))
      grouped[i] = {items[i].length, items[i].cost};
  }
  return grouped;
}

std::vector<Pack> deal(std::span<const PackItem> items, int ranks) {
  const std::vector<PackItem> grouped = in_groups(items);
  std::vector<Pack> whole = deal_groups(grouped, ranks);
  if (std::ranges::none_of(grouped, &PackItem::shared)) return whole;

  std::vector<Pack> cut = cut_evenly(items, ranks);
  const auto slowest = [&](const std::vector<Pack>& shares) {
    double most = 0;
    for (const Pack& share : shares) most = std::max(most, cost_of(items, share));
    return most;
  };
  return slowest(cut) < slowest(whole) ? cut : whole;
}

}  // namespace twinstep::optimized

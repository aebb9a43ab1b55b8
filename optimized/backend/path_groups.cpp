#include "optimized/backend/path_groups.h"

#include <ATen/ops/tensor.h>

#include <algorithm>

namespace twinstep::optimized {
namespace {

PathGroup group_of(Branches branches, int64_t first, int64_t end, bool shares) {
  PathGroup group{.first_row = branches[first].first};
  std::vector<int32_t> query_bounds{0};
  std::vector<int32_t> key_bounds{0};
  std::vector<int64_t> key_rows;
  for (int64_t i = first; i < end; ++i) {
    const Branch& branch = branches[i];
    group.rows += branch.rows();
    group.most_queries = std::max(group.most_queries, branch.rows());
    group.most_keys = std::max(group.most_keys, branch.path_length());
    query_bounds.push_back(static_cast<int32_t>(group.rows));
    key_bounds.push_back(static_cast<int32_t>(key_bounds.back() + branch.path_length()));
    if (shares) std::ranges::copy(path_rows(branches, i), std::back_inserter(key_rows));
  }
  group.query_bounds = at::tensor(query_bounds);
  group.key_bounds = at::tensor(key_bounds);
  if (shares) {
    group.key_rows = at::tensor(key_rows);
    group.key_order = at::tensor(rows_by_index(key_rows));
  }
  return group;
}

}  // namespace

std::vector<int64_t> rows_by_index(const std::vector<int64_t>& indices,
                                   std::optional<int64_t> left_out) {
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < std::ssize(indices); ++row) {
    if (indices[row] != left_out) rows.push_back(row);
  }
  std::ranges::stable_sort(rows, {}, [&](int64_t row) { return indices[row]; });
  return rows;
}

std::vector<PathGroup> path_groups(Branches branches) {
  const bool shares = std::ranges::any_of(branches, &Branch::position);
  std::vector<PathGroup> groups;
  for (int64_t first = 0, end = 0; first < std::ssize(branches); first = end) {
    for (int64_t keys = 0; end < std::ssize(branches); ++end) {
      keys += branches[end].path_length();
      if (keys > kKeysPerRow * branches.back().end) break;
    }
    groups.push_back(group_of(branches, first, end, shares));
  }
  return groups;
}

}  // namespace twinstep::optimized

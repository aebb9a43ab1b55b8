#include "optimized/backend/branch.h"

#include <numeric>

namespace twinstep::optimized {

std::vector<Branch> branches_of(std::span<const int64_t> bounds, std::span<const int64_t> shared) {
  std::vector<Branch> branches;
  for (size_t i = 0; i + 1 < bounds.size(); ++i) {
    if (bounds[i] == bounds[i + 1]) continue;
    const int64_t position = shared.empty() ? 0 : shared[i];
    int64_t parent = std::ssize(branches) - 1;
    while (parent >= 0 && branches[parent].position >= position) parent = branches[parent].parent;
    branches.push_back({bounds[i], bounds[i + 1], position, parent});
  }
  return branches;
}

std::vector<int64_t> path_rows(Branches branches, int64_t branch) {
  std::vector<int64_t> rows(branches[branch].path_length());
  for_each_run(branches, branch, [&](int64_t row, int64_t position, int64_t count) {
    std::iota(rows.begin() + position, rows.begin() + position + count, row);
  });
  return rows;
}

}  // namespace twinstep::optimized

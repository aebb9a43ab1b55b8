#pragma once

// A micro-batch is a forest. Documents that begin alike lie side by side, and each has rows only
// for the tokens that it does not share with the one before it:
//
//   a b c d      branch 0: rows a b c d, from position 0
//   a b c e f    branch 1: rows e f,     from position 3; its parent is 0
//   a g          branch 2: row  g,       from position 1; its parent is 0
//
// A branch's path is its whole document. Its rows attend to that, and to nothing else.

#include <cstdint>
#include <span>
#include <vector>

namespace twinstep::optimized {

struct Branch {
  int64_t first = 0;  // its rows are [first, end), at least one
  int64_t end = 0;
  int64_t position = 0;  // of its first row
  int64_t parent = -1;   // the branch that has the position before that

  int64_t rows() const { return end - first; }
  int64_t path_length() const { return position + rows(); }
};

using Branches = std::span<const Branch>;

/// Document i has the rows [bounds[i], bounds[i + 1]), after shared[i] tokens of the one before it.
/// Without `shared`, none shares any.
std::vector<Branch> branches_of(std::span<const int64_t> bounds,
                                std::span<const int64_t> shared = {});

/// Calls visit(row, position, count) for each run of rows on a branch's path, from its end back.
template <typename Visit>
void for_each_run(Branches branches, int64_t branch, const Visit& visit) {
  for (int64_t end = branches[branch].path_length(); branch >= 0;) {
    const Branch& own = branches[branch];
    visit(own.first, own.position, end - own.position);
    end = own.position;
    branch = own.parent;
  }
}

/// [path_length]
std::vector<int64_t> path_rows(Branches branches, int64_t branch);

}  // namespace twinstep::optimized

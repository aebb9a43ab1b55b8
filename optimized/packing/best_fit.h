#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace twinstep::optimized {

/// How many documents there are of each length.
using LengthCounts = std::map<int64_t, int64_t>;

/// `rows` rows that each hold documents of these lengths.
struct RowPattern {
  LengthCounts lengths;
  int64_t rows = 0;
};

/// Best-fit decreasing: the longest document first, each into the fullest row that has room.
/// Rows that look alike are filled together, so the time depends on the number of distinct lengths,
/// not of documents. Every length must be in [1, capacity].
std::vector<RowPattern> best_fit_patterns(const LengthCounts& counts, int64_t capacity);

/// The same for single documents: each row as indices into `lengths`.
std::vector<std::vector<size_t>> best_fit_rows(std::span<const int64_t> lengths, int64_t capacity);

}  // namespace twinstep::optimized

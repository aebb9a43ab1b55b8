#include "optimized/packing/best_fit.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <ranges>

namespace twinstep::optimized {

std::vector<RowPattern> best_fit_patterns(const LengthCounts& counts, int64_t capacity) {
  std::multimap<int64_t, RowPattern> by_room;
  for (const auto& [length, count] : std::views::reverse(counts)) {
    TORCH_CHECK(length >= 1 && length <= capacity, "best_fit: a document of ", length,
                " tokens does not fit a row of ", capacity);
    for (int64_t left = count; left > 0;) {
      const auto tightest = by_room.lower_bound(length);
      const bool new_rows = tightest == by_room.end();
      const int64_t room = new_rows ? capacity : tightest->first;
      // A row that takes one document becomes the tightest, so it takes as many as fit.
      const int64_t per_row = std::min(room / length, left);
      const int64_t rows = std::min(left / per_row, new_rows ? left : tightest->second.rows);

      RowPattern filled;
      if (!new_rows && tightest->second.rows == rows) {
        filled = std::move(by_room.extract(tightest).mapped());
      } else if (!new_rows) {
        filled = tightest->second;
        tightest->second.rows -= rows;
      }
      filled.rows = rows;
      filled.lengths[length] += per_row;
      by_room.emplace(room - per_row * length, std::move(filled));
      left -= rows * per_row;
    }
  }

  std::vector<RowPattern> patterns;
  patterns.reserve(by_room.size());
  for (auto& [room, pattern] : by_room) patterns.push_back(std::move(pattern));
  return patterns;
}

std::vector<std::vector<size_t>> best_fit_rows(std::span<const int64_t> lengths, int64_t capacity) {
  LengthCounts counts;
  std::multimap<int64_t, size_t> unplaced;
  for (size_t i = 0; i < lengths.size(); ++i) {
    ++counts[lengths[i]];
    unplaced.emplace(lengths[i], i);
  }

  std::vector<std::vector<size_t>> rows;
  for (const RowPattern& pattern : best_fit_patterns(counts, capacity)) {
    for (int64_t copy = 0; copy < pattern.rows; ++copy) {
      std::vector<size_t>& row = rows.emplace_back();
      for (const auto& [length, count] : std::views::reverse(pattern.lengths)) {
        for (int64_t i = 0; i < count; ++i) {
          row.push_back(unplaced.extract(unplaced.lower_bound(length)).mapped());
        }
      }
    }
  }
  return rows;
}

}  // namespace twinstep::optimized

#pragma once

#include "optimized/backend/kernels.h"

namespace twinstep::optimized {

/// A group has at most this many keys for each row of its micro-batch. All the paths together may
/// have as many as there are documents.
inline constexpr int64_t kKeysPerRow = 4;

/// The rows with the same index side by side, as Kernels::add_rows wants them.
std::vector<int64_t> rows_by_index(const std::vector<int64_t>& indices,
                                   std::optional<int64_t> left_out = {});

/// With their tensors on the host. Where no token is shared there is one, unless it would be empty.
std::vector<PathGroup> path_groups(Branches branches);

}  // namespace twinstep::optimized

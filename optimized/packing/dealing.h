#pragma once

#include "optimized/packing/packer.h"

namespace twinstep::optimized {

/// The items of a share, whose indices rise, with what each shares with the one before it there.
std::vector<PackItem> items_of(std::span<const PackItem> items, const Pack& share);

/// The same items, less the beginnings that are too short to keep documents together for.
std::vector<PackItem> in_groups(std::span<const PackItem> items);

/// Each rank's share, with rising indices. The costliest costs at most one document more than it
/// would in an even deal, beside the beginnings that it repeats.
std::vector<Pack> deal(std::span<const PackItem> items, int ranks);

}  // namespace twinstep::optimized

#pragma once

#include "harness/spec/document.h"

#include <span>

namespace twinstep::optimized {

/// The tokens with which both begin.
int64_t common_length(const Document& a, const Document& b);

/// A document's place in the tree of all documents' tokens.
struct Leaf {
  size_t document = 0;
  int64_t shared = 0;  // with the one before it; no earlier one shares more
};

/// The documents in the order of their tokens, which is depth first.
std::vector<Leaf> in_tree_order(std::span<const Document> documents);

}  // namespace twinstep::optimized

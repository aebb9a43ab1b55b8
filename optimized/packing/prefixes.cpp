#include "optimized/packing/prefixes.h"

#include <algorithm>

namespace twinstep::optimized {

int64_t common_length(const Document& a, const Document& b) {
  return std::ranges::mismatch(a.input_ids, b.input_ids).in1 - a.input_ids.begin();
}

std::vector<Leaf> in_tree_order(std::span<const Document> documents) {
  std::vector<Leaf> leaves(documents.size());
  for (size_t i = 0; i < leaves.size(); ++i) leaves[i].document = i;
  std::ranges::stable_sort(leaves, [&](const Leaf& a, const Leaf& b) {
    return documents[a.document].input_ids < documents[b.document].input_ids;
  });
  for (size_t i = 1; i < leaves.size(); ++i) {
    leaves[i].shared =
        common_length(documents[leaves[i - 1].document], documents[leaves[i].document]);
  }
  return leaves;
}

}  // namespace twinstep::optimized

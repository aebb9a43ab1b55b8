#pragma once

#include <twinstep/packer.h>

#include <string>

namespace twinstep {

/// A decoder-only transformer, as far as its matrix products go.
struct TransformerShape {
  int64_t layers = 0;
  int64_t hidden_size = 0;
  int64_t query_size = 0;  ///< heads times the size of one
  int64_t vocab_size = 0;
  int64_t block_matrices = 0;  ///< elements of the linear layers' weights in all blocks together
};

/// Totals the FLOPs that training needs, forward and backward: the linear layers on every token,
/// causal attention within each document, and the output head on targets only.
class FlopCounter {
 public:
  /// Every size must be positive; else it throws std::invalid_argument.
  explicit FlopCounter(const TransformerShape& shape);

  void add(const PackedBatch& batch);

  /// Exact, in decimal, since a long run passes 2^64.
  const std::string& total() const { return total_; }

 private:
  TransformerShape shape_;
  std::string total_ = "0";
};

}  // namespace twinstep

#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace twinstep {

/// One document. Labels are aligned with the inputs, as in Hugging Face: position i is trained to
/// predict labels[i + 1], and -100 is ignored. Without labels, the inputs stand for them.
struct Sequence {
  std::vector<int64_t> input_ids;
  std::vector<int64_t> labels;
};

/// Documents laid end to end, without padding. The tensors are int64, on the CPU.
struct PackedBatch {
  at::Tensor input_ids;    ///< [tokens]
  at::Tensor positions;    ///< [tokens], from 0 in each document
  at::Tensor bounds;       ///< [documents + 1]: document i is rows [bounds[i], bounds[i + 1])
  at::Tensor target_rows;  ///< [targets], rising: row target_rows[i] ...
  at::Tensor target_ids;   ///< [targets]: ... must predict target_ids[i]

  /// [tokens, tokens], true where a row may attend: to itself and earlier rows of its document.
  /// Attention on one document after another, by `bounds`, is the same and cheaper.
  at::Tensor attention_mask() const;
};

/// Deals a step's documents evenly to the ranks, and packs each share into few micro-batches.
struct Packer {
  int64_t micro_batch_tokens = 1024;
  int rank = 0;
  int ranks = 1;

  /// Takes the documents of all ranks, and returns this rank's micro-batches, which may be none.
  /// Throws std::invalid_argument for a document that is empty, too long or wrongly labelled.
  std::vector<PackedBatch> pack(std::span<const Sequence> documents) const;
};

}  // namespace twinstep

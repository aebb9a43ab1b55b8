#include <twinstep/packer.h>

#include "optimized/packing/micro_batch.h"
#include "optimized/public/require.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

namespace twinstep {

at::Tensor PackedBatch::attention_mask() const {
  const at::Tensor rows = at::arange(positions.size(0), positions.options());
  const at::Tensor first_of_document = rows.sub(positions).unsqueeze(1);
  return rows.ge(first_of_document).logical_and(rows.le(rows.unsqueeze(1)));
}

std::vector<PackedBatch> Packer::pack(std::span<const Sequence> documents) const {
  require(0 <= rank && rank < ranks, "Packer: there is no rank {} among {}", rank, ranks);
  std::vector<Document> labelled;
  std::vector<optimized::PackItem> items;
  for (const auto& [input_ids, labels] : documents) {
    const int64_t length = std::ssize(input_ids);
    require(0 < length && length <= micro_batch_tokens,
            "Packer: document {} has {} tokens, and must have 1 to micro_batch_tokens = {}",
            items.size(), length, micro_batch_tokens);
    require(labels.empty() || labels.size() == input_ids.size(),
            "Packer: document {} has {} tokens but {} labels", items.size(), length, labels.size());
    labelled.push_back({input_ids, labels.empty() ? input_ids : labels});
    items.push_back({length, static_cast<double>(length)});
  }

  const auto tensor = [](const std::vector<int64_t>& values) {
    return at::tensor(values, at::kLong);
  };
  const BatchSpec rows{.micro_batch_tokens = micro_batch_tokens, .share_prefixes = false};
  const auto by_rank = optimized::pack_step(items, rows, ranks);
  std::vector<PackedBatch> batches;
  for (const optimized::Pack& pack : by_rank[rank]) {
    const optimized::MicroBatch batch = optimized::make_micro_batch(labelled, pack, {}, rows);
    batches.push_back({tensor(batch.tokens), tensor(batch.positions), tensor(batch.bounds),
                       tensor(batch.target_rows), tensor(batch.target_ids)});
  }
  return batches;
}

}  // namespace twinstep

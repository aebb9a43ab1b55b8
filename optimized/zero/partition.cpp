#include "optimized/zero/partition.h"

namespace twinstep::optimized {

Partition::Partition(std::vector<std::vector<Parameter>> buckets, const ZeroSpec& zero,
                     Precision precision, Backend& backend, Group& group)
    : plan(std::move(buckets), zero.stage == 0 ? 1 : group.size()),
      shard(zero.stage == 0 ? 0 : group.rank()),
      stage(zero.stage),
      offload(zero.offload),
      overlap(zero.overlaps_update()),
      state_place(zero.offload ? Place::host : Place::device),
      precision(precision),
      backend(backend),
      group(group) {}

std::pair<at::Tensor, EventPtr> Partition::gather(const at::Tensor& piece, bool often) const {
  const int64_t size = piece.numel() * plan.shards();
  const at::Tensor whole = often ? backend.borrow(size, piece.scalar_type())
                                 : backend.allocate(size, piece.scalar_type(), Place::device);
  own_piece(whole).copy_(piece);
  return {whole, stage == 0 ? backend.compute().record() : group.all_gather(whole)};
}

TensorMap Partition::by_name(size_t bucket, const at::Tensor& whole) const {
  const at::Tensor copy = whole.to(whole.options().device(at::kCPU), false, /*copy=*/true);
  TensorMap tensors;
  int64_t offset = 0;
  for (const Parameter& parameter : plan.parameters(bucket)) {
    tensors[parameter.name] = copy.narrow(0, offset, parameter.size()).view(parameter.shape);
    offset += parameter.size();
  }
  return tensors;
}

}  // namespace twinstep::optimized

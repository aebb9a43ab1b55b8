#include "optimized/model/device_batch.h"

#include "optimized/backend/path_groups.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <span>

namespace twinstep::optimized {
namespace {

// A kernel takes its indices on trust.
void require_below(const std::vector<int64_t>& indices, int64_t limit, const char* what) {
  for (const int64_t index : indices) {
    TORCH_CHECK(0 <= index && index < limit, what, " ", index, " is outside the model's ", limit);
  }
}

/// Arrays side by side, and the tensors that are to view them on the device.
class Upload {
 public:
  template <typename T>
  void add(at::Tensor& tensor, const std::vector<T>& values,
           at::ScalarType dtype = c10::CppTypeToScalarType<T>::value) {
    add_bytes(tensor, std::as_bytes(std::span(values)), dtype);
  }
  /// Of a tensor that is on the host so far.
  void add(at::Tensor& tensor) {
    if (!tensor.defined()) return;
    add_bytes(tensor, {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()},
              tensor.scalar_type());
  }

  int64_t size() const { return std::ssize(bytes_); }

  void send(const at::Tensor& room, Backend& backend) {
    backend.upload(room, at::from_blob(bytes_.data(), {size()}, at::kByte));
    for (const auto& [tensor, offset, bytes, dtype] : arrays_)
      *tensor = room.narrow(0, offset, bytes).view(dtype);
  }

 private:
  struct Array {
    at::Tensor* tensor;
    int64_t offset;
    int64_t bytes;
    at::ScalarType dtype;
  };

  void add_bytes(at::Tensor& tensor, std::span<const std::byte> own, at::ScalarType dtype) {
    const size_t alignment = c10::elementSize(dtype);
    bytes_.resize((bytes_.size() + alignment - 1) / alignment * alignment);
    arrays_.push_back({&tensor, size(), std::ssize(own), dtype});
    bytes_.insert(bytes_.end(), own.begin(), own.end());
  }

  std::vector<Array> arrays_;
  std::vector<std::byte> bytes_;
};

std::vector<int64_t> places_among(const std::vector<int64_t>& sorted, std::vector<int64_t> rows) {
  for (int64_t& row : rows) row = std::ranges::lower_bound(sorted, row) - sorted.begin();
  return rows;
}

}  // namespace

DeviceBatch::DeviceBatch(const MicroBatch& batch, const MergedTargets& merged, bool only_targets,
                         const TrainingSpec& spec, double loss_factor, Workspace& workspace,
                         Backend& backend)
    : branches(branches_of(batch.bounds, batch.shared)) {
  const ModelSpec& model = spec.model;
  require_below(batch.tokens, model.vocab_size, "token");
  require_below(batch.target_ids, model.vocab_size, "target");
  if (model.learned_positions) require_below(batch.positions, model.max_positions, "position");

  Upload upload;
  upload.add(tokens, batch.tokens);
  upload.add(positions, batch.positions);
  upload.add(token_order, rows_by_index(batch.tokens, model.padding_token));
  if (model.learned_positions) upload.add(position_order, rows_by_index(batch.positions));

  const bool repeats_rows = merged.rows.size() > merged.distinct_rows.size();
  if (only_targets) upload.add(wanted, merged.distinct_rows);
  if (!only_targets || repeats_rows) {
    upload.add(target_places,
               only_targets ? places_among(merged.distinct_rows, merged.rows) : merged.rows);
  }
  if (repeats_rows) upload.add(target_order, rows_by_index(merged.rows));
  upload.add(targets.ids, merged.ids);
  std::vector<float> scaled = merged.weights;
  for (float& weight : scaled) weight *= static_cast<float>(loss_factor);
  upload.add(targets.weights, scaled);
  upload.add(target_weights, merged.weights);
  upload.add(losses, std::vector<float>(scaled.size()));
  if (spec.objective.takes_rollouts()) upload.add(targets.rollouts, merged.rollouts, at::kFloat);

  if (spec.device != Device::cpu) groups = path_groups(branches);
  for (PathGroup& group : groups) {
    for (at::Tensor* each :
         {&group.key_rows, &group.key_order, &group.query_bounds, &group.key_bounds})
      upload.add(*each);
  }

  const bool fits = upload.size() <= kBytesPerRow * std::ssize(batch.tokens) + kFixedBytes;
  upload.send(fits ? workspace.take(1, upload.size(), at::kByte).flatten()
                   : backend.allocate(upload.size(), at::kByte, Place::device),
              backend);
  if (targets.rollouts.defined()) targets.rollouts = targets.rollouts.view({std::ssize(scaled), 2});
}

}  // namespace twinstep::optimized

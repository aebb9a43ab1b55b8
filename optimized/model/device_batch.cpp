#include "optimized/model/device_batch.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <span>

namespace twinstep::optimized {
namespace {

std::vector<int64_t> rows_by_index(const std::vector<int64_t>& indices,
                                   std::optional<int64_t> left_out = {}) {
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < std::ssize(indices); ++row) {
    if (indices[row] != left_out) rows.push_back(row);
  }
  std::ranges::stable_sort(rows, {}, [&](int64_t row) { return indices[row]; });
  return rows;
}

// A kernel takes its indices on trust.
void require_below(const std::vector<int64_t>& indices, int64_t limit, const char* what) {
  for (const int64_t index : indices) {
    TORCH_CHECK(0 <= index && index < limit, what, " ", index, " is outside the model's ", limit);
  }
}

}  // namespace

DeviceBatch::DeviceBatch(const MicroBatch& batch, const ModelSpec& model, double loss_factor,
                         Workspace& workspace, Backend& backend) {
  require_below(batch.tokens, model.vocab_size, "token");
  require_below(batch.target_ids, model.vocab_size, "target");
  if (model.learned_positions) require_below(batch.positions, model.max_positions, "position");
  std::vector<float> scaled = batch.target_weights;
  for (float& weight : scaled) weight *= static_cast<float>(loss_factor);

  struct Array {
    at::Tensor* tensor;
    int64_t bytes;
    at::ScalarType dtype;
  };
  std::vector<Array> arrays;
  std::vector<std::byte> bytes;
  const auto append = [&]<typename T>(at::Tensor& tensor, const std::vector<T>& values) {
    const auto own = std::as_bytes(std::span(values));
    bytes.insert(bytes.end(), own.begin(), own.end());
    arrays.push_back({&tensor, std::ssize(own), c10::CppTypeToScalarType<T>::value});
  };
  // The widest first, so that each is aligned.
  append(tokens, batch.tokens);
  append(positions, batch.positions);
  append(token_order, rows_by_index(batch.tokens, model.padding_token));
  if (model.learned_positions) append(position_order, rows_by_index(batch.positions));
  append(target_rows, batch.target_rows);
  append(target_ids, batch.target_ids);
  append(target_weights, batch.target_weights);
  append(gradient_weights, scaled);
  append(bounds, std::vector<int32_t>(batch.bounds.begin(), batch.bounds.end()));

  const at::Tensor all = workspace.take(1, std::ssize(bytes), at::kByte).flatten();
  backend.upload(all, at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte));
  int64_t offset = 0;
  for (const Array& array : arrays) {
    *array.tensor = all.narrow(0, offset, array.bytes).view(array.dtype);
    offset += array.bytes;
  }
}

}  // namespace twinstep::optimized

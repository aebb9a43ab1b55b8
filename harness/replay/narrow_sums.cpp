#include "harness/replay/narrow_sums.h"

namespace twinstep {
namespace {

float rounded_to(at::ScalarType dtype, float value) {
  if (dtype == at::kBFloat16) return at::BFloat16(value);
  return dtype == at::kHalf ? static_cast<float>(at::Half(value)) : value;
}

}  // namespace

void NarrowSums::add(const std::string& name, const at::Tensor& rows, const at::Tensor& terms) {
  const at::Tensor indices = rows.cpu();
  const at::Tensor widened = terms.to(at::kCPU, at::kFloat);
  const auto index = indices.accessor<int64_t, 1>();
  const auto term = widened.accessor<float, 2>();
  const at::ScalarType dtype = terms.scalar_type();
  std::map<int64_t, Row>& sum = sums_[name];
  for (int64_t t = 0; t < term.size(0); ++t) {
    Row& row = sum[index[t]];
    row.narrow.resize(term.size(1));
    row.exact.resize(term.size(1));
    for (int64_t i = 0; i < term.size(1); ++i) {
      row.narrow[i] = rounded_to(dtype, row.narrow[i] + term[t][i]);
      row.exact[i] += term[t][i];
    }
  }
}

void NarrowSums::add_errors_to(TensorMap& gradient, double factor) const {
  for (const auto& [name, rows] : sums_) {
    at::Tensor& tensor = gradient.at(name);
    tensor = tensor.cpu().contiguous();
    auto* values = tensor.data_ptr<float>();
    for (const auto& [index, row] : rows) {
      for (size_t i = 0; i < row.exact.size(); ++i) {
        values[index * row.exact.size() + i] +=
            static_cast<float>((row.narrow[i] - row.exact[i]) * factor);
      }
    }
  }
}

}  // namespace twinstep

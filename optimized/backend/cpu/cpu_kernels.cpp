#include "optimized/backend/cpu/cpu_kernels.h"

#include "optimized/backend/cpu/cpu_attention.h"
#include "optimized/backend/cpu/matmul.h"
#include "optimized/backend/cpu/simd/rows.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace twinstep::optimized {
namespace {

constexpr int64_t kElementsPerThread = 16384;  // less takes less time than waking a thread

/// The rows of a matrix, as pointers. In [rows, heads, width] each head counts as a row.
class Rows {
 public:
  explicit Rows(const at::Tensor& matrix)
      : data_(static_cast<char*>(matrix.data_ptr())),
        heads_(matrix.dim() == 3 ? matrix.size(1) : 1),
        row_bytes_(matrix.stride(0) * matrix.element_size()),
        head_bytes_(matrix.stride(1) * matrix.element_size()),
        precision_(precision_of(matrix.scalar_type())) {}

  float* operator[](int64_t row) const { return static_cast<float*>(working(row).data); }
  simd::WorkingRow working(int64_t row) const {
    return {data_ + row / heads_ * row_bytes_ + row % heads_ * head_bytes_, precision_};
  }

 private:
  char* data_;
  int64_t heads_;
  int64_t row_bytes_;
  int64_t head_bytes_;
  Precision precision_;
};

template <typename Body>
void for_each_index(int64_t count, int64_t elements_each, const Body& body) {
  at::parallel_for(0, count, kElementsPerThread / elements_each + 1,
                   [&](int64_t begin, int64_t end) {
                     for (int64_t i = begin; i < end; ++i) body(i);
                   });
}

template <typename Body>
void for_each_row(const at::Tensor& matrix, const Body& body) {
  for_each_index(matrix.numel() / matrix.size(-1), matrix.size(-1), body);
}

/// A norm's rows, with its parameters in fp32.
class NormRows {
 public:
  explicit NormRows(const Norm& norm)
      : input_(norm.input),
        statistics_(norm.statistics),
        gain_(norm.gain()),
        bias_(norm.bias_w.defined() ? norm.bias_w.to(at::kFloat) : at::Tensor()),
        shared_{.gain = gain_.const_data_ptr<float>(),
                .bias = bias_.defined() ? bias_.const_data_ptr<float>() : nullptr,
                .width = gain_.numel()} {}

  simd::NormRow operator[](int64_t i) const {
    simd::NormRow row = shared_;
    row.input = input_[i];
    row.statistics = statistics_[i];
    return row;
  }

 private:
  Rows input_;
  Rows statistics_;
  at::Tensor gain_;
  at::Tensor bias_;
  simd::NormRow shared_;
};

}  // namespace

void CpuKernels::matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
                        bool accumulate) {
  cpu_matmul(library_, out, a_w, b_w, accumulate);
  tally(FlopCount(out.numel()) * a_w.size(1));
}

void CpuKernels::matmul_with_bias(const at::Tensor& out, const at::Tensor& x_w,
                                  const at::Tensor& weight_w, const at::Tensor& bias_w) {
  if (x_w.numel() == 0 || choose_matmul(library_, x_w.scalar_type()) != MatmulLibrary::highway)
    return TorchKernels::matmul_with_bias(out, x_w, weight_w, bias_w);
  const at::Tensor bias = bias_w.to(at::kFloat);
  highway_matmul(out, x_w, weight_w, /*accumulate=*/false, bias.const_data_ptr<float>());
  tally(FlopCount(out.numel()) * x_w.size(1));
}

std::string CpuKernels::matmul_library(at::ScalarType dtype) const {
  return name_of(choose_matmul(library_, dtype));
}

void CpuKernels::add_rows(const at::Tensor& table, const at::Tensor& indices,
                          const at::Tensor& order, const at::Tensor& rows, double scale) {
  const Rows sums(table);
  const Rows terms(rows);
  const auto* index = indices.const_data_ptr<int64_t>();
  const std::span sorted(order.const_data_ptr<int64_t>(), order.numel());
  // The first row of each index adds all of its rows.
  for_each_index(std::ssize(sorted), rows.size(1), [&](int64_t first) {
    const int64_t own = index[sorted[first]];
    if (first > 0 && index[sorted[first - 1]] == own) return;
    for (int64_t i = first; i < std::ssize(sorted) && index[sorted[i]] == own; ++i)
      simd::add(sums[own], terms[sorted[i]], static_cast<float>(scale), rows.size(1), sums[own]);
  });
}

void CpuKernels::norm(const Norm& norm, const Residual& terms, const at::Tensor& out) {
  const bool adds = terms.stream.defined();
  const NormRows rows(norm);
  const Rows x(norm.input);
  const Rows stream = adds ? Rows(terms.stream) : x;
  const Rows branch = adds ? Rows(terms.branch) : x;
  const Rows y(out);
  for_each_row(norm.input, [&](int64_t i) {
    const simd::NormRow row = rows[i];
    if (adds) simd::add(stream[i], branch[i], 1, row.width, x[i]);
    simd::norm(row, static_cast<float>(norm.eps), y.working(i));
  });
}

void CpuKernels::norm_backward(const Norm& norm, const NormGradients& d) {
  // The parameters' gradients are summed by blocks of rows, then over the blocks in order.
  constexpr int64_t kBlock = 64;
  const int64_t width = norm.input.size(-1);
  const int64_t rows = norm.input.numel() / width;
  const int64_t blocks = at::divup(rows, kBlock);
  const bool has_bias = d.bias.defined();
  partial_sums_.assign(blocks * 2 * width, 0);

  const NormRows norm_rows(norm);
  const Rows dy(d.out);
  const Rows dx(d.input);
  for_each_index(blocks, kBlock * width, [&](int64_t block) {
    float* sums = &partial_sums_[block * 2 * width];
    for (int64_t i = block * kBlock; i < std::min(rows, (block + 1) * kBlock); ++i) {
      simd::norm_backward(norm_rows[i], dy[i], dx[i], d.accumulate, sums,
                          has_bias ? sums + width : nullptr);
    }
  });
  const auto add_sums = [&](const at::Tensor& gradient, int64_t first) {
    auto* total = gradient.data_ptr<float>();
    for (int64_t block = 0; block < blocks; ++block) {
      const float* sums = &partial_sums_[block * 2 * width + first];
      std::transform(sums, sums + width, total, total, std::plus());
    }
  };
  add_sums(d.gain, 0);
  if (has_bias) add_sums(d.bias, width);
  if (d.input_w.defined()) d.input_w.copy_(d.input);
}

void CpuKernels::rotate(const at::Tensor& qkv, const HeadShape& shape, const at::Tensor& cos_sin,
                        bool backward) {
  const Rows heads(qkv);
  const Rows angles(cos_sin);
  const int64_t pairs = cos_sin.size(1) / 2;
  for_each_row(qkv, [&](int64_t i) {
    simd::rotate(heads[i], shape.heads + shape.kv_heads, shape.head_dim, pairs, angles[i],
                 backward ? -1 : 1);
  });
}

void CpuKernels::attend(Attention& attention) { tally(cpu_attend(attention)); }

HeadViews CpuKernels::attend_backward(const Attention& attention, const at::Tensor& d_output,
                                      const at::Tensor& d_qkv) {
  tally(cpu_attend_backward(attention, d_output, d_qkv));
  return attention.shape.views_of(d_qkv);
}

void CpuKernels::activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) {
  const simd::ActivationShape shape{kind, out_w.size(1), input.size(1) > out_w.size(1)};
  const Rows x(input);
  const Rows y(out_w);
  for_each_row(input, [&](int64_t i) { simd::activate(shape, x[i], y.working(i)); });
}

void CpuKernels::activate_backward(Activation kind, const at::Tensor& input,
                                   const at::Tensor& d_out, const at::Tensor& d_input_w) {
  const simd::ActivationShape shape{kind, d_out.size(1), input.size(1) > d_out.size(1)};
  const Rows x(input);
  const Rows dy(d_out);
  const Rows dx(d_input_w);
  for_each_row(input,
               [&](int64_t i) { simd::activate_backward(shape, x[i], dy[i], dx.working(i)); });
}

void CpuKernels::loss(const ObjectiveSpec& objective, const at::Tensor& logits,
                      const Targets& targets, const at::Tensor& losses,
                      const at::Tensor& d_logits_w) {
  const int64_t width = logits.size(1);
  const Rows x(logits);
  const Rows dx(d_logits_w);
  const auto* target = targets.ids.const_data_ptr<int64_t>();
  const auto* weight = targets.weights.const_data_ptr<float>();
  const auto* rollouts = rollouts_of(targets);
  auto* loss = losses.data_ptr<float>();
  for_each_row(logits, [&](int64_t i) {
    const simd::Target own{target[i], weight[i], rollouts == nullptr ? nullptr : rollouts + i,
                           ratio_bounds(objective)};
    loss[i] = simd::loss(objective, x[i], width, own, dx.working(i));
  });
}

}  // namespace twinstep::optimized

#include "optimized/backend/cpu/matmul.h"

#include <dnnl.hpp>

namespace twinstep::optimized {
namespace {

dnnl::memory::desc describe(const at::Tensor& matrix) {
  using Type = dnnl::memory::data_type;
  // Rows of one element may have any stride in ATen; oneDNN wants the dense one.
  const auto strides =
      matrix.is_contiguous() ? dnnl::memory::dims{matrix.size(1), 1} : matrix.strides().vec();
  return {matrix.sizes().vec(), matrix.dtype() == at::kFloat ? Type::f32 : Type::bf16, strides};
}

}  // namespace

bool has_onednn() { return true; }

void onednn_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                   bool accumulate) {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::primitive_attr attributes;
  attributes.set_deterministic(true);
  if (accumulate) {
    dnnl::post_ops add_to_output;
    add_to_output.append_sum();
    attributes.set_post_ops(add_to_output);
  }
  // oneDNN keeps the kernels it generates, by shape.
  const dnnl::matmul product({engine, describe(a), describe(b), describe(out), attributes});
  const auto memory = [](const at::Tensor& matrix) {
    return dnnl::memory(describe(matrix), engine, matrix.data_ptr());
  };
  dnnl::stream stream(engine);
  product.execute(
      stream,
      {{DNNL_ARG_SRC, memory(a)}, {DNNL_ARG_WEIGHTS, memory(b)}, {DNNL_ARG_DST, memory(out)}});
  stream.wait();
}

}  // namespace twinstep::optimized

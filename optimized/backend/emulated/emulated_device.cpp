#include "optimized/backend/emulated/emulated_device.h"

#include "optimized/backend/cpu/cpu_kernels.h"
#include "optimized/backend/emulated/launch.h"
#include "optimized/backend/span.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>

namespace twinstep::optimized::emulated {
namespace {

using gpu::FlashCall;
using gpu::FlashResult;

// op(x) as [rows, columns], by BLAS's own definition.
at::Tensor column_major(const gpu::BlasMatrix& x, int rows, int columns) {
  const int64_t leading = x.leading_dimension;
  TORCH_CHECK(leading >= (x.transposed ? columns : rows), "gemm: a leading dimension is too small");
  return at::from_blob(x.data, {rows, columns},
                       {x.transposed ? leading : 1, x.transposed ? 1 : leading}, x.dtype);
}

void require_flash_operand(const at::Tensor& x, const FlashCall& call) {
  TORCH_CHECK(x.dtype() == call.qkv[0].dtype() && gpu::flash_takes(x.scalar_type(), x.size(2)) &&
                  x.size(0) > 0 && x.stride(2) == 1 && (x.stride(0) | x.stride(1)) % 8 == 0 &&
                  reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0,
              "flash attention would refuse or misread this operand");
}

/// A call's documents with a query for every key. Those that the call lacks are zeros.
class WholeDocuments {
 public:
  explicit WholeDocuments(const FlashCall& call) : keys_(call.qkv[1].size(0)) {
    const at::Tensor queries = call.query_bounds.to(at::kLong).diff();
    const at::Tensor bounds = call.key_bounds.to(at::kLong);
    TORCH_CHECK(queries.sum().item<int64_t>() == call.qkv[0].size(0) &&
                    bounds[-1].item<int64_t>() == keys_ &&
                    queries.max().item<int64_t>() <= call.most_queries &&
                    bounds.diff().max().item<int64_t>() <= call.most_keys,
                "flash attention would leave rows out");
    branches = branches_of({bounds.const_data_ptr<int64_t>(), static_cast<size_t>(bounds.numel())});
    const at::Tensor lacking_so_far = (bounds - call.query_bounds).slice(0, 1);
    places_ = at::arange(call.qkv[0].size(0)) + lacking_so_far.repeat_interleave(queries);
  }

  /// [queries, ...] -> [keys, ...], and back.
  at::Tensor spread(const at::Tensor& x) const {
    std::vector<int64_t> shape = x.sizes().vec();
    shape[0] = keys_;
    return x.new_zeros(shape).index_copy(0, places_, x);
  }
  at::Tensor of_queries(const at::Tensor& x) const { return x.index_select(0, places_); }

  /// As a call of the CPU's kernel, in fp32.
  Attention attention(const FlashCall& call) const {
    const auto& [q, k, v] = call.qkv;
    for (const at::Tensor& x : call.qkv) require_flash_operand(x, call);
    return {.shape = {q.size(1), k.size(1), q.size(2)},
            .scale = call.scale,
            .window = call.earlier_keys < 0 ? INT64_MAX : call.earlier_keys + 1,
            .branches = branches,
            .working = at::kFloat,
            .qkv = at::cat({spread(q), k, v}, 1).flatten(1).to(at::kFloat)};
  }

  std::vector<Branch> branches;

 private:
  int64_t keys_;
  at::Tensor places_;
};

class EmulatedDevice final : public gpu::Device {
 public:
  explicit EmulatedDevice(Allocator allocator) : allocate_(std::move(allocator)) {}

  void launch(const gpu::Launch& launch) override {
    const Span span(kLaunch);
    gpu::launch_on_host(launch);
  }

  std::string blas_name() const override { return "libtorch"; }

  void gemm(const gpu::BlasCall& call) override {
    const Span span(kLaunch);
    TORCH_CHECK(call.a.dtype == call.b.dtype &&
                    (call.c.dtype == call.a.dtype || call.c.dtype == at::kFloat),
                "gemm: cuBLAS has no such mix of dtypes");
    const at::Tensor c = column_major(call.c, call.m, call.n);
    const at::Tensor product = column_major(call.a, call.m, call.k)
                                   .to(at::kFloat)
                                   .mm(column_major(call.b, call.k, call.n).to(at::kFloat));
    c.copy_(call.accumulate ? product.add_(c) : product);
  }

  void gemm_with_bias(const at::Tensor& out, const at::Tensor& x, const at::Tensor& weight,
                      const at::Tensor& bias) override {
    const Span span(kLaunch);
    TORCH_CHECK(out.dtype() == x.dtype() && bias.dtype() == x.dtype(), "addmm takes one dtype");
    out.copy_(at::addmm(bias.to(at::kFloat), x.to(at::kFloat), weight.to(at::kFloat)));
  }

  bool has_flash() const override { return true; }

  FlashResult flash(const FlashCall& call) override {
    const Span span(kLaunch);
    const at::Tensor& q = call.qkv[0];
    const WholeDocuments whole(call);
    Attention attention = whole.attention(call);
    const int64_t keys = attention.qkv.size(0);
    attention.output = attention.qkv.new_empty({keys, attention.shape.query_width()});
    attention.log_sums = attention.qkv.new_empty({q.size(1), keys});
    cpu_.attend(attention);
    return {copy_of(whole.of_queries(attention.output).view(q.sizes()), q.scalar_type()),
            copy_of(whole.of_queries(attention.log_sums.t()).t(), at::kFloat)};
  }

  HeadViews flash_backward(const FlashCall& call, const FlashResult& forward,
                           const at::Tensor& d_output) override {
    const auto& [q, k, v] = call.qkv;
    const bool grouped = k.size(1) != q.size(1);
    // Beside the main kernel, one sums d_output * output and one rounds the queries' gradient. Two
    // more sum over groups of heads.
    for (int i = 0; i < (grouped ? 4 : 2); ++i) const Span other(kLaunch);
    const Span span(kLaunch);
    require_flash_operand(d_output, call);
    const at::Tensor temporaries =
        allocate_(gpu::flash_backward_bytes({q.size(1), k.size(1), q.size(2)}, q.size(0), k.size(0),
                                            call.query_bounds.numel() - 1),
                  at::kByte);

    const WholeDocuments whole(call);
    Attention attention = whole.attention(call);
    attention.output = whole.spread(forward.output.flatten(1).to(at::kFloat));
    attention.log_sums = whole.spread(forward.log_sums.t()).t().contiguous();
    HeadViews gradients =
        cpu_.attend_backward(attention, whole.spread(d_output.flatten(1).to(at::kFloat)),
                             attention.qkv.new_empty(attention.qkv.sizes()));
    gradients[0] = whole.of_queries(gradients[0]);
    for (at::Tensor& gradient : gradients) gradient = copy_of(gradient, q.scalar_type());
    return gradients;
  }

  at::Tensor packed_attention(const FlashCall& call) override {
    if (call.earlier_keys >= 0) return {};
    const auto& [q, k, v] = call.qkv;
    const WholeDocuments whole(call);
    const at::Tensor output = whole.of_queries(
        attend_by_branch({whole.spread(q), k, v}, whole.branches, INT64_MAX, call.scale));
    // The first bound is 0. This has autograd save the bounds, as it does for the real operators.
    return output.addcmul(output, call.query_bounds.narrow(0, 0, 1))
        .addcmul(output, call.key_bounds.narrow(0, 0, 1));
  }

  void deterministically(const std::function<void()>& body) override { body(); }

 private:
  at::Tensor copy_of(const at::Tensor& x, at::ScalarType dtype) {
    return allocate_(x.numel(), dtype).view(x.sizes()).copy_(x);
  }

  Allocator allocate_;
  CpuKernels cpu_{MatmulLibrary::libtorch};
};

}  // namespace

std::unique_ptr<gpu::Device> make_device(Allocator allocator) {
  return std::make_unique<EmulatedDevice>(std::move(allocator));
}

}  // namespace twinstep::optimized::emulated

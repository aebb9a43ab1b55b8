#include "optimized/backend/emulated/emulated_device.h"

#include "optimized/backend/cpu/cpu_kernels.h"
#include "optimized/backend/emulated/launch.h"
#include "optimized/backend/span.h"

#include <ATen/ops/addmm.h>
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

std::vector<int64_t> bounds_of(const FlashCall& call) {
  const int* bounds = call.bounds.const_data_ptr<int>();
  return {bounds, bounds + call.bounds.numel()};
}

/// A call of flash attention as one of the CPU's kernel, in fp32.
class WideAttention {
 public:
  explicit WideAttention(const FlashCall& call) : bounds_(bounds_of(call)) {
    const auto& [q, k, v] = call.qkv;
    for (const at::Tensor& x : call.qkv) require_flash_operand(x, call);
    TORCH_CHECK(
        bounds_.back() == q.size(0) && call.bounds.diff().le(call.longest).all().item<bool>(),
        "flash attention would leave rows out");
    attention = {.shape = {q.size(1), k.size(1), q.size(2)},
                 .scale = call.scale,
                 .window = call.earlier_keys < 0 ? INT64_MAX : call.earlier_keys + 1,
                 .bounds = bounds_,
                 .working = at::kFloat,
                 .qkv = at::cat({q, k, v}, 1).flatten(1).to(at::kFloat)};
  }

  Attention attention;

 private:
  std::vector<int64_t> bounds_;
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
    WideAttention wide(call);
    Attention& attention = wide.attention;
    attention.output = attention.qkv.new_empty({q.size(0), attention.shape.query_width()});
    attention.log_sums = allocate_(q.size(1) * q.size(0), at::kFloat).view({q.size(1), q.size(0)});
    cpu_.attend(attention);
    return {copy_of(attention.output.view(q.sizes()), q.scalar_type()), attention.log_sums};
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
        allocate_(gpu::flash_backward_bytes({q.size(1), k.size(1), q.size(2)}, q.size(0),
                                            call.bounds.numel() - 1),
                  at::kByte);

    WideAttention wide(call);
    Attention& attention = wide.attention;
    attention.output = forward.output.flatten(1).to(at::kFloat);
    attention.log_sums = forward.log_sums;
    HeadViews gradients = cpu_.attend_backward(attention, d_output.flatten(1).to(at::kFloat),
                                               attention.qkv.new_empty(attention.qkv.sizes()));
    for (at::Tensor& gradient : gradients) gradient = copy_of(gradient, q.scalar_type());
    return gradients;
  }

  at::Tensor packed_attention(const FlashCall& call) override {
    if (call.earlier_keys >= 0) return {};
    const at::Tensor output = attend_by_document(call.qkv, bounds_of(call), INT64_MAX, call.scale);
    // The first bound is 0. This has autograd save the bounds, as it does for the real operators.
    return output.addcmul(output, call.bounds.narrow(0, 0, 1));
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

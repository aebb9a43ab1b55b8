#include "optimized/backend/cuda/cuda_device.h"

#include "optimized/backend/cuda/launch.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/cuda/Exceptions.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/addmm.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <cublas_v2.h>

namespace twinstep::optimized::gpu {
namespace {

constexpr int64_t kCausalFromBottomRight = 2;  // a custom_mask_type of the memory-efficient kernel

// With 1, flash attention takes a path for decoding, whose sums its backward would misread.
int64_t flash_length(int64_t length) { return std::max<int64_t>(length, 2); }
int64_t later_keys(const FlashCall& call) { return call.earlier_keys < 0 ? -1 : 0; }

class CudaDevice final : public Device {
 public:
  void launch(const Launch& launch) override {
    AT_CUDA_CHECK(launch_on_gpu(launch, c10::cuda::getCurrentCUDAStream()));
  }

  std::string blas_name() const override { return "cublas"; }

  // cuBLAS itself, since it takes 16-bit operands to an fp32 sum in place, in every version.
  void gemm(const BlasCall& call) override {
    const auto operation = [](const BlasMatrix& x) {
      return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    const auto type = [](const BlasMatrix& x) {
      return at::cuda::ScalarTypeToCudaDataType(x.dtype);
    };
    const float alpha = 1;
    const float beta = call.accumulate ? 1 : 0;
    // LibTorch binds the handle to the current stream, and sets its math mode anew for each use.
    cublasHandle_t handle = at::cuda::getCurrentCUDABlasHandle();
    TORCH_CUDABLAS_CHECK(
        cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    TORCH_CUDABLAS_CHECK(
        cublasGemmEx(handle, operation(call.a), operation(call.b), call.m, call.n, call.k, &alpha,
                     call.a.data, type(call.a), call.a.leading_dimension, call.b.data, type(call.b),
                     call.b.leading_dimension, &beta, call.c.data, type(call.c),
                     call.c.leading_dimension, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

  // With a vector for its first argument, addmm is one call of cuBLASLt.
  void gemm_with_bias(const at::Tensor& out, const at::Tensor& x, const at::Tensor& weight,
                      const at::Tensor& bias) override {
    // Only a rank's process comes here, so these settings reach no one else's products.
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
    at::globalContext().setAllowFP16ReductionCuBLAS(false);
    at::Tensor result = out;
    at::addmm_out(result, bias, x, weight);
  }

  bool has_flash() const override { return at::cuda::getCurrentDeviceProperties()->major >= 8; }

  FlashResult flash(const FlashCall& call) override {
    const auto& [q, k, v] = call.qkv;
    const auto [output, log_sums, random_state, unused, mask] = at::_flash_attention_forward(
        q, k, v, call.query_bounds, call.key_bounds, flash_length(call.most_queries),
        flash_length(call.most_keys), /*dropout_p=*/0,
        /*is_causal=*/true, /*return_debug_mask=*/false, call.scale, call.earlier_keys,
        later_keys(call));
    return {output, log_sums, {random_state, unused}};
  }

  HeadViews flash_backward(const FlashCall& call, const FlashResult& forward,
                           const at::Tensor& d_output) override {
    const auto& [q, k, v] = call.qkv;
    const auto [d_q, d_k, d_v] = at::_flash_attention_backward(
        d_output, q, k, v, forward.output, forward.log_sums, call.query_bounds, call.key_bounds,
        flash_length(call.most_queries), flash_length(call.most_keys), /*dropout_p=*/0,
        /*is_causal=*/true, forward.kept.at(0), forward.kept.at(1), call.scale, call.earlier_keys,
        later_keys(call));
    return {d_q, d_k, d_v};
  }

  at::Tensor packed_attention(const FlashCall& call) override {
    const auto& [q, k, v] = call.qkv;
    if (has_flash() && flash_takes(q.scalar_type(), q.size(2))) return flash(call).output;
    // Autograd does not pass a window on to the memory-efficient kernel's backward.
    if (call.earlier_keys >= 0) return {};
    // That kernel takes the packed rows as a batch of one.
    return std::get<0>(at::_efficient_attention_forward(
                           q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), /*bias=*/{},
                           call.query_bounds, call.key_bounds, call.most_queries, call.most_keys,
                           /*dropout_p=*/0, kCausalFromBottomRight, /*compute_log_sumexp=*/true,
                           call.scale))
        .squeeze(0);
  }

  void deterministically(const std::function<void()>& body) override {
    at::Context& context = at::globalContext();
    const auto restore =
        c10::make_scope_exit([&context, on = context.deterministicAlgorithms(),
                              warns = context.deterministicAlgorithmsWarnOnly(),
                              fills = context.deterministicFillUninitializedMemory()] {
          context.setDeterministicAlgorithms(on, warns);
          context.setDeterministicFillUninitializedMemory(fills);
        });
    context.setDeterministicAlgorithms(true, /*warn_only=*/false);
    context.setDeterministicFillUninitializedMemory(false);
    body();
  }
};

}  // namespace

std::unique_ptr<Device> make_cuda_device() { return std::make_unique<CudaDevice>(); }

}  // namespace twinstep::optimized::gpu

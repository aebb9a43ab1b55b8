#include "optimized/backend/cuda/cuda_kernels.h"

#include "optimized/backend/blas_call.h"
#include "optimized/backend/cuda/lamb.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/cuda/Exceptions.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <c10/cuda/CUDAStream.h>
#include <cublas_v2.h>

namespace twinstep::optimized {
namespace {

constexpr int64_t kLargestFlashHead = 192;  // above it, backward needs more than some GPUs have
constexpr int64_t kCausalFromTopLeft = 1;   // a custom_mask_type of the memory-efficient kernel

template <typename T>
at::Tensor as_bytes(std::span<T> values) {
  void* data = const_cast<std::remove_const_t<T>*>(values.data());
  return at::from_blob(data, {static_cast<int64_t>(values.size_bytes())}, at::kByte);
}

}  // namespace

// cuBLAS itself, since it takes 16-bit operands to an fp32 sum in place, in every version.
void CudaKernels::matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
                         bool accumulate) {
  if (a_w.numel() == 0 || b_w.numel() == 0) {
    if (!accumulate) out.zero_();
    return;
  }
  const BlasCall call = blas_call_for(out, a_w, b_w);
  const cudaDataType type = at::cuda::ScalarTypeToCudaDataType(a_w.scalar_type());
  const auto operation = [](const BlasOperand& x) {
    return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  const float alpha = 1;
  const float beta = accumulate ? 1 : 0;
  // LibTorch binds this handle to the current stream, and leaves TF32 off.
  TORCH_CUDABLAS_CHECK(
      cublasGemmEx(at::cuda::getCurrentCUDABlasHandle(), operation(call.a), operation(call.b),
                   call.m, call.n, call.k, &alpha, call.a.data, type, call.a.leading_dimension,
                   call.b.data, type, call.b.leading_dimension, &beta, call.c, CUDA_R_32F,
                   call.c_leading_dimension, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  tally(FlopCount(out.numel()) * a_w.size(1));
}

at::Tensor CudaKernels::fused_attention(const Attention& spec, const at::Tensor& q,
                                        const at::Tensor& k, const at::Tensor& v) {
  const std::span<const int64_t> bounds = spec.bounds;
  if (!std::ranges::equal(bounds, bounds_)) {
    bounds_.assign(bounds.begin(), bounds.end());
    device_bounds_ = at::tensor(bounds_).to(q.device());
  }
  int64_t longest = 0;
  for (size_t i = 1; i < bounds.size(); ++i) longest = std::max(longest, bounds[i] - bounds[i - 1]);

  const bool slides = spec.window < longest;
  const bool ampere = at::cuda::getCurrentDeviceProperties()->major >= 8;
  if (q.dtype() != at::kFloat && ampere && q.size(2) <= kLargestFlashHead) {
    // It counts the keys on either side of a query's own, and takes -1 for all of them.
    const int64_t left = slides ? spec.window - 1 : -1;
    const int64_t right = slides ? 0 : -1;
    return std::get<0>(
        at::_flash_attention_forward(q, k, v, device_bounds_, device_bounds_, longest, longest,
                                     /*dropout_p=*/0, /*is_causal=*/true,
                                     /*return_debug_mask=*/false, spec.scale, left, right));
  }
  // Autograd does not pass a window on to the memory-efficient kernel's backward.
  if (slides) return TorchKernels::fused_attention(spec, q, k, v);
  // That kernel takes the packed rows as a batch of one.
  return std::get<0>(at::_efficient_attention_forward(q.unsqueeze(0), k.unsqueeze(0),
                                                      v.unsqueeze(0), /*bias=*/{}, device_bounds_,
                                                      device_bounds_, longest, longest,
                                                      /*dropout_p=*/0, kCausalFromTopLeft,
                                                      /*compute_log_sumexp=*/true, spec.scale))
      .squeeze(0);
}

void CudaStepKernels::run(Pass pass, std::span<const StepSlice> chunks,
                          const StepCoefficients& coefficients, Precision working,
                          std::span<SquaredNorms> sums) {
  const at::Tensor device_chunks = as_bytes(chunks).to(at::kCUDA);
  const at::Tensor host_sums = as_bytes(sums);
  const at::Tensor device_sums = at::empty(host_sums.sizes(), device_chunks.options());
  AT_CUDA_CHECK(launch_step_pass(
      pass, static_cast<const StepSlice*>(device_chunks.const_data_ptr()),
      static_cast<int>(chunks.size()), coefficients,
      at::cuda::ScalarTypeToCudaDataType(dtype_of(working)),
      static_cast<SquaredNorms*>(device_sums.data_ptr()), c10::cuda::getCurrentCUDAStream()));
  if (pass != Pass::apply) host_sums.copy_(device_sums);
}

}  // namespace twinstep::optimized

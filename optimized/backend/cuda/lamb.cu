#include "optimized/backend/cuda/lamb.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/block/block_reduce.cuh>

namespace twinstep::optimized {
namespace {

constexpr int kThreads = 512;

struct AddNorms {
  __device__ SquaredNorms operator()(const SquaredNorms& a, const SquaredNorms& b) const {
    return {a.w + b.w, a.u + b.u};
  }
};

// No atomics: a block sums its chunk in a fixed order, and the host adds the chunks.
template <Pass kPass, typename Working>
__global__ void __launch_bounds__(kThreads)
    step_pass(const StepSlice* chunks, StepCoefficients coefficients, SquaredNorms* sums) {
  const StepSlice chunk = chunks[blockIdx.x];
  SquaredNorms own;
  for (int64_t i = threadIdx.x; i < chunk.size; i += kThreads) {
    step_element<Working>(kPass, chunk, i, coefficients, own);
  }
  if constexpr (kPass != Pass::apply) {
    using Reduce = cub::BlockReduce<SquaredNorms, kThreads>;
    __shared__ typename Reduce::TempStorage storage;
    const SquaredNorms total = Reduce(storage).Reduce(own, AddNorms());
    if (threadIdx.x == 0) sums[blockIdx.x] = total;
  }
}

auto kernel_for(Pass pass, cudaDataType working) {
  if (pass == Pass::gradient_squares) return &step_pass<Pass::gradient_squares, float>;
  if (pass == Pass::advance_moments) return &step_pass<Pass::advance_moments, float>;
  if (working == CUDA_R_16BF) return &step_pass<Pass::apply, __nv_bfloat16>;
  return working == CUDA_R_16F ? &step_pass<Pass::apply, __half> : &step_pass<Pass::apply, float>;
}

}  // namespace

cudaError_t launch_step_pass(Pass pass, const StepSlice* chunks, int count,
                             const StepCoefficients& coefficients, cudaDataType working,
                             SquaredNorms* sums, cudaStream_t stream) {
  const auto kernel = kernel_for(pass, working);
  kernel<<<count, kThreads, 0, stream>>>(chunks, coefficients, sums);
  return cudaGetLastError();
}

}  // namespace twinstep::optimized

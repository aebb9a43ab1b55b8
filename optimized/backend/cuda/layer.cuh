#pragma once

// What the kernels of gpu/kernels use beyond CUDA's own words for threads, shared memory, barriers
// and shuffles. emulated/layer.h has all of it for the host.

#include "optimized/backend/gpu/kernels/launches.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#define TWINSTEP_UNROLL _Pragma("unroll")
#define TWINSTEP_UNROLL_4 _Pragma("unroll 4")

namespace twinstep::optimized::gpu {
namespace {

using Stream = cudaStream_t;

template <typename Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments,
            Stream stream) {
  kernel<<<dim3(grid.x, grid.y), grid.threads, 0, stream>>>(arguments);
}

__device__ float widened(float x) { return x; }
__device__ float widened(Bf16 x) { return __bfloat162float(__ushort_as_bfloat16(x.bits)); }
__device__ float widened(Fp16 x) { return __half2float(__ushort_as_half(x.bits)); }

// To the nearest, and ties to even.
__device__ void round_to(float& to, float x) { to = x; }
__device__ void round_to(Bf16& to, float x) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
}
__device__ void round_to(Fp16& to, float x) { to.bits = __half_as_ushort(__float2half_rn(x)); }

__device__ float fast_exp(float x) { return __expf(x); }
__device__ float fast_inverse(float x) { return __fdividef(1, x); }

// Only as CUDA's own vector types does a pack surely move in instructions of that width.
template <typename Pack>
struct Words {
  using Word = std::conditional_t<alignof(Pack) == 16, uint4, uint2>;
  static constexpr int kCount = sizeof(Pack) / sizeof(Word);

  Word at[kCount];
};

template <typename Pack, bool kPastL1 = false>
__device__ Pack load_aligned(const void* from) {
  Words<Pack> words;
  const auto* word = static_cast<const typename Words<Pack>::Word*>(from);
  TWINSTEP_UNROLL for (int i = 0; i < words.kCount; ++i) {
    words.at[i] = kPastL1 ? __ldcg(word + i) : word[i];
  }
  Pack pack;
  memcpy(&pack, &words, sizeof(pack));
  return pack;
}

/// What another block of this launch has written, which this one's cache may not have seen.
template <typename Pack>
__device__ Pack load_from_other_block(const void* from) {
  return load_aligned<Pack, true>(from);
}

// __stwb is the ordinary store, which the compiler cannot split as it may an assignment.
template <typename Pack>
__device__ void store_aligned(const Pack& pack, void* to) {
  Words<Pack> words;
  memcpy(&words, &pack, sizeof(pack));
  auto* word = static_cast<typename Words<Pack>::Word*>(to);
  TWINSTEP_UNROLL for (int i = 0; i < words.kCount; ++i) __stwb(word + i, words.at[i]);
}

}  // namespace
}  // namespace twinstep::optimized::gpu

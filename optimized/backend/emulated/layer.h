#pragma once

// CUDA's words, and cuda/layer.cuh, for the host's compiler.

#include "optimized/backend/emulated/grid.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstring>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA chose the names
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time
#define threadIdx emulated::position.thread
#define blockIdx emulated::position.block
#define blockDim emulated::position.block_size
#define gridDim emulated::position.grid_size
#define TWINSTEP_UNROLL
#define TWINSTEP_UNROLL_4

namespace twinstep::optimized::gpu {
namespace {

using Site = std::source_location;

inline void __syncthreads(Site site = Site::current()) { emulated::barrier(site); }
inline void __threadfence() {}

inline unsigned atomicInc(unsigned* counter, unsigned most) {
  return std::exchange(*counter, *counter >= most ? 0 : *counter + 1);
}

/// For whole warps only.
template <typename T>
T __shfl_xor_sync(unsigned /*lanes*/, T value, int lane_mask, Site site = Site::current()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  bits = emulated::shuffle(bits, lane_mask, site);
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

struct Stream {};

template <typename Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments, Stream) {
  emulated::run_grid(grid, [&] { kernel(arguments); });
}

inline float widened(float x) { return x; }
inline float widened(Bf16 x) { return c10::BFloat16(x.bits, c10::BFloat16::from_bits()); }
inline float widened(Fp16 x) { return c10::Half(x.bits, c10::Half::from_bits()); }

inline void round_to(float& to, float x) { to = x; }
inline void round_to(Bf16& to, float x) { to.bits = c10::BFloat16(x).x; }
inline void round_to(Fp16& to, float x) { to.bits = c10::Half(x).x; }

inline float fast_exp(float x) { return std::exp(x); }
inline float fast_inverse(float x) { return 1 / x; }

template <typename Pack>
void require_aligned(const void* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % alignof(Pack) != 0) emulated::misaligned_access();
}

// Not memcpy, which the thread sanitizer must be told to pass over, since Gloo's threads race in
// it.
inline void copy_words(void* to, const void* from, size_t bytes) {
  using Word [[gnu::may_alias]] = uint64_t;
  for (size_t i = 0; i < bytes / sizeof(Word); ++i) {
    static_cast<volatile Word*>(to)[i] = static_cast<const volatile Word*>(from)[i];
  }
}

template <typename Pack>
Pack load_aligned(const void* from) {
  require_aligned<Pack>(from);
  Pack pack;
  copy_words(&pack, from, sizeof(pack));
  return pack;
}

template <typename Pack>
Pack load_from_other_block(const void* from) {
  return load_aligned<Pack>(from);
}

template <typename Pack>
void store_aligned(const Pack& pack, void* to) {
  require_aligned<Pack>(to);
  copy_words(to, &pack, sizeof(pack));
}

}  // namespace
}  // namespace twinstep::optimized::gpu

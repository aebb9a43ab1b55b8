#pragma once

// A thread's share of a row: a few consecutive elements, moved 16 bytes at a time, held in fp32.

#include "optimized/backend/gpu/kernels/launches.h"

#include <type_traits>

namespace twinstep::optimized::gpu {
namespace {

constexpr int kPerThread = 8;

template <int kCount = kPerThread>
struct Values {
  float at[kCount];

  __device__ float& operator[](int i) { return at[i]; }
  __device__ float operator[](int i) const { return at[i]; }
};

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packed {
  T at[kCount];
};

template <typename T>
__device__ T* row_of(const Rows& rows, int64_t row) {
  return static_cast<T*>(rows.data) + row * rows.stride;
}

/// The first `count` elements, which may be none or more than it takes, and then `rest`. With
/// kAligned, `from` is aligned, and either all are there or none.
template <bool kAligned, int kCount = kPerThread, typename T>
__device__ Values<kCount> load(const T* from, int count, float rest = 0) {
  Values<kCount> values;
  if (kAligned && count > 0) {
    const auto packed = load_aligned<Packed<T, kCount>>(from);
    TWINSTEP_UNROLL for (int i = 0; i < kCount; ++i) values[i] = widened(packed.at[i]);
  } else {
    TWINSTEP_UNROLL for (int i = 0; i < kCount; ++i) {
      values[i] = !kAligned && i < count ? widened(from[i]) : rest;
    }
  }
  return values;
}

template <bool kAligned, int kCount, typename T>
__device__ void store(const Values<kCount>& values, T* to, int count) {
  Packed<T, kCount> packed;
  TWINSTEP_UNROLL for (int i = 0; i < kCount; ++i) round_to(packed.at[i], values[i]);
  if constexpr (kAligned) {
    if (count > 0) store_aligned(packed, to);
  } else {
    TWINSTEP_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = packed.at[i];
    }
  }
}

/// a + factor * b
template <int kCount>
__device__ Values<kCount> plus(Values<kCount> a, const Values<kCount>& b, float factor = 1) {
  TWINSTEP_UNROLL for (int i = 0; i < kCount; ++i) a[i] = fmaf(factor, b[i], a[i]);
  return a;
}

/// The hardware's approximations are good to 2^-21, which only fp32 results would show.
template <typename T>
__device__ float exp_for(float x) {
  return std::is_same_v<T, float> ? expf(x) : fast_exp(x);
}

TWINSTEP_HOST_DEVICE inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
}
inline bool is_aligned(int elements) { return elements % kPerThread == 0; }
inline bool is_aligned(const Rows& rows) {
  return is_aligned(rows.data) && rows.stride % kPerThread == 0;
}

template <typename... Arguments>
bool all_aligned(const Arguments&... arguments) {
  return (is_aligned(arguments) && ...);
}

inline int divide_up(int64_t a, int64_t b) { return static_cast<int>((a + b - 1) / b); }

/// Whole warps, with kPerThread elements of a row for each thread.
inline int threads_for(int width, int most) {
  const int threads = 32 * divide_up(width, 32 * kPerThread);
  return threads < most ? threads : most;
}

/// Calls body(T{}, std::bool_constant<aligned>{}), which picks a kernel's instance.
template <typename Body>
void with_types(Type type, bool aligned, const Body& body) {
  const auto with = [&](auto element) {
    aligned ? body(element, std::true_type{}) : body(element, std::false_type{});
  };
  if (type == Type::fp32) with(float{});
  if (type == Type::bf16) with(Bf16{});
  if (type == Type::fp16) with(Fp16{});
}

}  // namespace
}  // namespace twinstep::optimized::gpu

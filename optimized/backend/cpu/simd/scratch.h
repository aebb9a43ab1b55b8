#pragma once

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <cstdint>

namespace twinstep::optimized::simd {

inline hwy::AlignedFreeUniquePtr<float[]> aligned_zeros(int64_t size) {
  auto memory = hwy::AllocateAligned<float>(size);
  if (!memory) throw std::bad_alloc();
  std::fill_n(memory.get(), size, 0.0F);
  return memory;
}

/// The calling thread's scratch memory, at least `size` floats. It is valid until the next call.
inline float* thread_scratch(int64_t size) {
  thread_local hwy::AlignedFreeUniquePtr<float[]> memory;
  thread_local int64_t held = 0;
  if (held < size) {
    memory = aligned_zeros(size);
    held = size;
  }
  return memory.get();
}

}  // namespace twinstep::optimized::simd

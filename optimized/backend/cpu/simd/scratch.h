#pragma once

#include <hwy/aligned_allocator.h>

#include <cstdint>

namespace twinstep::optimized::simd {

/// The calling thread's scratch memory, at least `size` floats. It is valid until the next call.
inline float* thread_scratch(int64_t size) {
  thread_local hwy::AlignedVector<float> memory;
  if (std::ssize(memory) < size) memory = hwy::AlignedVector<float>(size);
  return memory.data();
}

}  // namespace twinstep::optimized::simd

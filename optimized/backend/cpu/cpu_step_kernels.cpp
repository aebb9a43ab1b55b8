#include "optimized/backend/cpu/cpu_step_kernels.h"

#include "optimized/backend/cpu/simd/lamb.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace twinstep::optimized {
namespace {

constexpr int64_t kChunk = 16384;

struct Chunk {
  size_t slice;
  StepSlice elements;
  SquaredNorms sums;
};

// Chunks have a fixed size and their sums are added in order, whichever thread made them.
template <typename Body>
std::vector<Chunk> for_each_chunk(std::span<const StepSlice> slices, Precision working,
                                  const Body& body) {
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < slices.size(); ++i) {
    for (int64_t begin = 0; begin < slices[i].size; begin += kChunk) {
      const int64_t count = std::min(kChunk, slices[i].size - begin);
      chunks.push_back({.slice = i, .elements = slices[i].part(begin, count, working)});
    }
  }
  at::parallel_for(0, std::ssize(chunks), 4, [&](int64_t begin, int64_t end) {
    std::for_each(chunks.begin() + begin, chunks.begin() + end, body);
  });
  return chunks;
}

}  // namespace

double CpuStepKernels::gradient_squares(std::span<const StepSlice> slices) {
  const auto chunks = for_each_chunk(slices, Precision::fp32, [](Chunk& chunk) {
    chunk.sums.u = simd::sum_of_squares(chunk.elements.gradient, chunk.elements.size);
  });
  double total = 0;
  for (const Chunk& chunk : chunks) total += chunk.sums.u;
  return total;
}

std::vector<SquaredNorms> CpuStepKernels::advance_moments(std::span<const StepSlice> slices,
                                                          const StepCoefficients& coefficients) {
  const auto chunks = for_each_chunk(slices, Precision::fp32, [&](Chunk& chunk) {
    chunk.sums = simd::advance_moments(chunk.elements, coefficients);
  });
  std::vector<SquaredNorms> norms(slices.size());
  for (const Chunk& chunk : chunks) {
    norms[chunk.slice].w += chunk.sums.w;
    norms[chunk.slice].u += chunk.sums.u;
  }
  return norms;
}

void CpuStepKernels::apply(std::span<const StepSlice> slices, const StepCoefficients& coefficients,
                           Precision working_precision) {
  for_each_chunk(slices, working_precision, [&](const Chunk& chunk) {
    simd::apply(chunk.elements, coefficients, working_precision);
  });
}

}  // namespace twinstep::optimized

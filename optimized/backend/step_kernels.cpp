#include "optimized/backend/step_kernels.h"

#include "optimized/backend/span.h"

#include <algorithm>

namespace twinstep::optimized {

StepSlice part_of(const StepSlice& slice, int64_t begin, int64_t count, Precision working) {
  StepSlice part = slice;
  part.w += begin;
  part.m += begin;
  part.v += begin;
  part.gradient += begin;
  if (part.working != nullptr) {
    part.working = static_cast<char*>(part.working) + begin * bytes_per_element(working);
  }
  part.size = count;
  return part;
}

double StepKernels::gradient_squares(std::span<const StepSlice> slices) {
  double total = 0;
  for (const SquaredNorms& sums :
       run_in_chunks(Pass::gradient_squares, slices, {}, Precision::fp32)) {
    total += sums.u;
  }
  return total;
}

std::vector<SquaredNorms> StepKernels::advance_moments(std::span<const StepSlice> slices,
                                                       const StepCoefficients& coefficients) {
  return run_in_chunks(Pass::advance_moments, slices, coefficients, Precision::fp32);
}

void StepKernels::apply(std::span<const StepSlice> slices, Precision working) {
  run_in_chunks(Pass::apply, slices, {}, working);
}

StepKernels::Chunks StepKernels::cut(std::span<const StepSlice> slices, Precision working) const {
  Chunks cuts;
  for (int i = 0; i < std::ssize(slices); ++i) {
    for (int64_t begin = 0; begin < slices[i].size; begin += chunk_size_) {
      cuts.chunks.push_back(
          part_of(slices[i], begin, std::min(chunk_size_, slices[i].size - begin), working));
      cuts.slice_of_chunk.push_back(i);
    }
  }
  return cuts;
}

std::vector<SquaredNorms> StepKernels::run_in_chunks(Pass pass, std::span<const StepSlice> slices,
                                                     const StepCoefficients& coefficients,
                                                     Precision working) {
  const Span span(pass == Pass::gradient_squares ? "gradient norm" : "update");
  const auto [chunks, slice_of_chunk] = cut(slices, working);
  std::vector<SquaredNorms> by_chunk(chunks.size());
  if (!chunks.empty()) run(pass, chunks, coefficients, working, by_chunk);

  std::vector<SquaredNorms> by_slice(slices.size());
  for (size_t i = 0; i < chunks.size(); ++i) {
    by_slice[slice_of_chunk[i]].w += by_chunk[i].w;
    by_slice[slice_of_chunk[i]].u += by_chunk[i].u;
  }
  return by_slice;
}

}  // namespace twinstep::optimized

#include "optimized/backend/gpu/fused_step_kernels.h"

#include "optimized/backend/span.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

namespace twinstep::optimized::gpu {
namespace {

template <typename T>
at::Tensor bytes_of(std::span<T> values) {
  void* data = const_cast<std::remove_const_t<T>*>(values.data());
  return at::from_blob(data, {static_cast<int64_t>(values.size_bytes())}, at::kByte);
}

/// An array of plain structs on the device.
template <typename T>
class DeviceArray {
 public:
  DeviceArray(Backend& backend, size_t size)
      : bytes_(backend.allocate(size * sizeof(T), at::kByte, Place::device)) {}
  DeviceArray(Backend& backend, std::span<const T> values) : DeviceArray(backend, values.size()) {
    if (!values.empty()) backend.upload(bytes_, bytes_of(values));
  }

  T* data() const { return static_cast<T*>(bytes_.data_ptr()); }
  const at::Tensor& bytes() const { return bytes_; }

 private:
  at::Tensor bytes_;
};

// Run 0 is all the chunks, for the gradient's norm; then comes a run for each slice.
std::vector<int> runs_of_chunks(std::span<const int> slice_of_chunk, int slices) {
  std::vector<int> bounds{0, static_cast<int>(slice_of_chunk.size())};
  for (int slice = 0; slice <= slices; ++slice) {
    bounds.push_back(std::ranges::lower_bound(slice_of_chunk, slice) - slice_of_chunk.begin());
  }
  return bounds;
}

class ChunkTable final : public ResidentStep {
 public:
  ChunkTable(Backend& backend, Device& device, std::span<const StepSlice> chunks,
             std::span<const int> slice_of_chunk, int slices, Precision working)
      : device_(device),
        slices_(slices),
        chunks_(backend, chunks),
        slice_of_chunk_(backend, slice_of_chunk),
        bounds_(backend, runs_of_chunks(slice_of_chunk, slices)),
        chunk_sums_(backend, chunks.size()),
        norms_(backend, slices + 1),
        pass_{.type = type_of(dtype_of(working)),
              .count = static_cast<int>(chunks.size()),
              .chunks = chunks_.data(),
              .chunk_sums = chunk_sums_.data(),
              .norms = norms_.data() + 1,
              .tensor_of_chunk = slice_of_chunk_.data()} {}

  at::Tensor gradient_squares() override {
    const Span span("gradient norm");
    launch(Pass::gradient_squares);
    device_.launch(SumChunks{1, bounds_.data(), chunk_sums_.data(), norms_.data()});
    return norms()[0].narrow(0, 1, 1);
  }

  at::Tensor advance_moments(const StepCoefficients& coefficients) override {
    const Span span("update");
    pass_.coefficients = coefficients;
    launch(Pass::advance_moments);
    if (slices_ > 0) {
      device_.launch(SumChunks{slices_, bounds_.data() + 2, chunk_sums_.data(), norms_.data() + 1});
    }
    return norms().narrow(0, 1, slices_);
  }

  void apply(const TrustRule& trust) override {
    const Span span("update");
    pass_.trust = trust;
    launch(Pass::apply);
  }

 private:
  void launch(Pass pass) {
    pass_.pass = pass;
    if (pass_.count > 0) device_.launch(pass_);
  }
  at::Tensor norms() const { return norms_.bytes().view(at::kDouble).view({-1, 2}); }

  Device& device_;
  int slices_;
  DeviceArray<StepSlice> chunks_;
  DeviceArray<int> slice_of_chunk_;
  DeviceArray<int> bounds_;
  DeviceArray<SquaredNorms> chunk_sums_;
  DeviceArray<SquaredNorms> norms_;  // of the whole gradient, then of each slice
  StepPass pass_;
};

}  // namespace

std::unique_ptr<ResidentStep> FusedStepKernels::make_resident(std::span<const StepSlice> slices,
                                                              Precision working) {
  const auto [chunks, slice_of_chunk] = cut(slices, working);
  return std::make_unique<ChunkTable>(backend_, device_, chunks, slice_of_chunk,
                                      static_cast<int>(slices.size()), working);
}

void FusedStepKernels::run(Pass pass, std::span<const StepSlice> chunks,
                           const StepCoefficients& coefficients, Precision working,
                           std::span<SquaredNorms> sums) {
  const DeviceArray<StepSlice> device_chunks(backend_, chunks);
  const DeviceArray<SquaredNorms> device_sums(backend_, chunks.size());
  device_.launch(StepPass{.pass = pass,
                          .type = type_of(dtype_of(working)),
                          .count = static_cast<int>(chunks.size()),
                          .chunks = device_chunks.data(),
                          .coefficients = coefficients,
                          .chunk_sums = device_sums.data()});
  if (pass != Pass::apply) bytes_of(sums).copy_(device_sums.bytes());
}

}  // namespace twinstep::optimized::gpu

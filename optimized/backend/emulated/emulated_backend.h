#pragma once

#include "optimized/backend/cpu/cpu_backend.h"
#include "optimized/backend/gpu/device.h"

namespace twinstep::optimized {

/// `device = "emulated"`: the GPU's back end with its kernels run on the host. It is for tests, and
/// slow. Where a GPU's host would stand and wait, there is a span named `kHostWait`.
class EmulatedBackend : public CpuBackend {
 public:
  static constexpr const char* kName = "CUDA kernels emulated on the host";
  static constexpr const char* kHostWait = "host wait";

  explicit EmulatedBackend(const TrainingSpec& spec = {});

  /// Filled with NaN, so that reading it first shows.
  at::Tensor allocate(int64_t size, at::ScalarType dtype, Place place) override;
  at::Tensor borrow(int64_t size, at::ScalarType dtype) override;
  std::optional<MemoryUse> memory_use() const override { return use_; }
  void upload(const at::Tensor& on_device, const at::Tensor& on_host) override;

  Queue& compute() override { return *stream_; }
  std::unique_ptr<Queue> make_copy_queue() override;
  EventPtr collective_event(std::function<void()> wait) override;

  Kernels& kernels() override { return *gpu_kernels_; }
  StepKernels& step_kernels(Place place) override;

 private:
  /// Counts it towards the peak while it lives.
  at::Tensor tracked(at::Tensor buffer);

  MemoryUse use_{};
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> buffers_;
  std::unique_ptr<Queue> stream_;
  std::unique_ptr<gpu::Device> device_;
  std::unique_ptr<Kernels> gpu_kernels_;
  std::unique_ptr<StepKernels> device_step_;
};

}  // namespace twinstep::optimized

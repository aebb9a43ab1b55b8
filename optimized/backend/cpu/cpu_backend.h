#pragma once

#include "harness/spec/training_spec.h"
#include "optimized/backend/backend.h"
#include "optimized/backend/cpu/cpu_memory.h"
#include "optimized/backend/cpu/host_queues.h"

namespace twinstep::optimized {

class CpuBackend : public Backend {
 public:
  /// Of the spec it reads `matmul`, `fused_kernels`, `fused_optimizer` and `zero.late_copies`.
  explicit CpuBackend(const TrainingSpec& spec = {});

  at::Tensor allocate(int64_t size, at::ScalarType dtype, Place place) override {
    return allocate_tagged(size, dtype, place == Place::device);
  }
  at::Tensor borrow(int64_t size, at::ScalarType dtype) override {
    return cache_->borrow(size, dtype);
  }
  bool on_device(const at::Tensor& tensor) const override { return is_tagged_device(tensor); }

  Queue& compute() override { return compute_; }
  std::unique_ptr<Queue> make_copy_queue() override { return make_update_queue(); }
  std::unique_ptr<HostQueue> make_update_queue() override;
  std::unique_ptr<HostQueue> make_host_queue() override { return std::make_unique<WorkerQueue>(); }
  EventPtr collective_event(std::function<void()> wait) override;

  Kernels& kernels() override { return *kernels_; }
  StepKernels& step_kernels(Place) override { return *step_kernels_; }

 private:
  bool late_copies_;
  std::shared_ptr<BufferCache> cache_ = std::make_shared<BufferCache>();
  InlineQueue compute_;
  std::unique_ptr<Kernels> kernels_;
  std::unique_ptr<StepKernels> step_kernels_;
};

}  // namespace twinstep::optimized

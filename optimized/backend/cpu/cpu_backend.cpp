#include "optimized/backend/cpu/cpu_backend.h"

#include "optimized/backend/cpu/cpu_kernels.h"
#include "optimized/backend/cpu/cpu_step_kernels.h"
#include "optimized/backend/cpu/plain_kernels.h"

namespace twinstep::optimized {
namespace {

struct CollectiveEvent final : Event {
  explicit CollectiveEvent(std::function<void()> wait) : wait(std::move(wait)) {}
  void synchronize(WaitSite) override { wait(); }

  std::function<void()> wait;
};

}  // namespace

CpuBackend::CpuBackend(const TrainingSpec& spec) {
  if (spec.fused_kernels) {
    kernels_ = std::make_unique<CpuKernels>(spec.matmul);
  } else {
    kernels_ = std::make_unique<PlainKernels>(spec.matmul);
  }
  if (spec.fused_optimizer) {
    step_kernels_ = std::make_unique<CpuStepKernels>();
  } else {
    step_kernels_ = std::make_unique<PlainStepKernels>();
  }
}

EventPtr CpuBackend::collective_event(std::function<void()> wait) {
  return std::make_shared<CollectiveEvent>(std::move(wait));
}

}  // namespace twinstep::optimized

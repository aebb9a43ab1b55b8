#include "optimized/backend/cpu/cpu_backend.h"

#include "optimized/backend/cpu/cpu_kernels.h"
#include "optimized/backend/cpu/cpu_step_kernels.h"
#include "optimized/backend/cpu/plain_kernels.h"

namespace twinstep::optimized {

CpuBackend::CpuBackend(const TrainingSpec& spec)
    : late_copies_(spec.zero.late_copies),
      step_kernels_(make_host_step_kernels(spec.fused_optimizer)) {
  if (spec.fused_kernels) {
    kernels_ = std::make_unique<CpuKernels>(spec.matmul);
  } else {
    kernels_ = std::make_unique<PlainKernels>(spec.matmul);
  }
}

std::unique_ptr<HostQueue> CpuBackend::make_update_queue() {
  if (late_copies_) return std::make_unique<LateQueue>();
  return make_host_queue();
}

EventPtr CpuBackend::collective_event(std::function<void()> wait) {
  return event_from(std::move(wait));
}

}  // namespace twinstep::optimized

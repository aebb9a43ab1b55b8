#include "optimized/backend/cpu/cpu_backend.h"

#include "harness/contract/errors.h"
#include "optimized/backend/cpu/cpu_kernels.h"
#include "optimized/backend/cpu/cpu_step_kernels.h"
#include "optimized/backend/cpu/plain_kernels.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <cstdlib>

namespace twinstep::optimized {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;

// A buffer's tag is its deleter, which every view of it shares.
void free_device_memory(void* memory) { std::free(memory); }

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

at::Tensor CpuBackend::allocate(int64_t size, at::ScalarType dtype, Place place) {
  const size_t bytes = std::max<size_t>(size * c10::elementSize(dtype), 1);
  const bool large = bytes >= kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, large ? kHugePage : kCacheLine, bytes) != 0) {
    throw RunError("out of memory: could not allocate {} bytes", bytes);
  }
  // Huge pages spare the products most of their TLB misses, and first use its page faults.
  if (large) madvise(memory, bytes, MADV_HUGEPAGE);
  return at::for_blob(memory, {size})
      .context(memory, place == Place::device ? free_device_memory : std::free)
      .options(dtype)
      .make_tensor();
}

bool CpuBackend::on_device(const at::Tensor& tensor) const {
  return tensor.storage().data_ptr().get_deleter() == free_device_memory;
}

EventPtr CpuBackend::collective_event(std::function<void()> wait) {
  return std::make_shared<CollectiveEvent>(std::move(wait));
}

}  // namespace twinstep::optimized

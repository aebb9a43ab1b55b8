#include "optimized/backend/cpu/cpu_memory.h"

#include "harness/io/errors.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <cstdlib>

namespace twinstep::optimized {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;

// A buffer's tag is its deleter.
void free_device_memory(void* memory) { std::free(memory); }

using GiveBack = std::function<void()>;
void end_loan(void* context) {
  const std::unique_ptr<GiveBack> give_back(static_cast<GiveBack*>(context));
  (*give_back)();
}

}  // namespace

at::Tensor allocate_tagged(int64_t size, at::ScalarType dtype, bool device) {
  const size_t bytes = std::max<size_t>(size * c10::elementSize(dtype), 1);
  const bool large = bytes >= kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, large ? kHugePage : kCacheLine, bytes) != 0) {
    throw RunError("out of memory: could not allocate {} bytes", bytes);
  }
  // Huge pages avoid most TLB misses in the products, and most page faults at first use.
  if (large) madvise(memory, bytes, MADV_HUGEPAGE);
  return at::for_blob(memory, {size})
      .context(memory, device ? free_device_memory : std::free)
      .options(dtype)
      .make_tensor();
}

bool is_tagged_device(const at::Tensor& tensor) {
  const c10::DeleterFnPtr tag = tensor.storage().data_ptr().get_deleter();
  return tag == free_device_memory || tag == end_loan;
}

at::Tensor BufferCache::borrow(int64_t size, at::ScalarType dtype) {
  const std::scoped_lock lock(mutex_);
  const auto kept = idle_.extract(size * c10::elementSize(dtype));
  const at::Tensor memory = kept ? kept.mapped() : allocate_tagged(size, dtype, /*device=*/true);
  auto* give_back = new GiveBack([cache = shared_from_this(), memory] {
    const std::scoped_lock lock(cache->mutex_);
    cache->idle_.emplace(memory.nbytes(), memory);
  });
  return at::for_blob(memory.data_ptr(), {size})
      .context(give_back, end_loan)
      .options(dtype)
      .make_tensor();
}

}  // namespace twinstep::optimized

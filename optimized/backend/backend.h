#pragma once

#include "optimized/backend/kernels.h"
#include "optimized/backend/queue.h"
#include "optimized/backend/step_kernels.h"

namespace twinstep::optimized {

enum class Place : uint8_t {
  device,
  host,
  pinned,  // on the host, where the device can copy to and from it while it computes
};

/// Of a device with memory of its own.
struct MemoryUse {
  int64_t peak_bytes;
  int64_t allocations;  // from the driver; one that a cache serves does not count
};

/// A device: its memory, its queues and its kernels. On the CPU all three places are ordinary
/// memory, but buffers keep their tags and queues are threads, so the same ordering runs for real.
class Backend {
 public:
  virtual ~Backend() = default;

  /// A flat buffer, not initialised.
  virtual at::Tensor allocate(int64_t size, at::ScalarType dtype, Place place) = 0;
  /// The same on the device, for a buffer that is soon dropped and soon needed again.
  virtual at::Tensor borrow(int64_t size, at::ScalarType dtype) {
    return allocate(size, dtype, Place::device);
  }
  /// Sets device memory aside for what LibTorch's operators will allocate on their own.
  virtual void set_aside(int64_t /*bytes*/) {}
  virtual bool on_device(const at::Tensor& tensor) const = 0;
  virtual std::optional<MemoryUse> memory_use() const { return std::nullopt; }
  /// A GPU's peak is that of the whole process, and goes back to what is in use now.
  virtual void forget_peak() {}

  /// Queues a copy on `compute()`. It waits for nothing, and `on_host` may be dropped at once.
  virtual void upload(const at::Tensor& on_device, const at::Tensor& on_host) {
    on_device.copy_(on_host);
  }

  /// The queue that kernels and ATen calls run on.
  virtual Queue& compute() = 0;
  virtual std::unique_ptr<Queue> make_copy_queue() = 0;
  virtual std::unique_ptr<HostQueue> make_host_queue() = 0;
  /// The queue of an overlapped update, whose tasks use a copy queue.
  virtual std::unique_ptr<HostQueue> make_update_queue() = 0;
  /// The event of a collective. `wait` calls c10d::Work::wait() on it.
  virtual EventPtr collective_event(std::function<void()> wait) = 0;

  virtual Kernels& kernels() = 0;
  /// The optimizer's kernels for state that lives at `place`.
  virtual StepKernels& step_kernels(Place place) = 0;
};

}  // namespace twinstep::optimized

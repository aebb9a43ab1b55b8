#pragma once

// Copies between the device and ordinary host memory, each through two pinned buffers: while the
// device copies one, the host works on the other.

#include "optimized/backend/backend.h"

#include <array>

namespace twinstep::optimized {

/// The elements of a staging buffer: at most 2^20, and at most a quarter of the largest piece.
int64_t staging_size(int64_t largest_piece);

/// Brings gradients to the host, on a thread of its own, while backward goes on.
class Downloader {
 public:
  Downloader(Backend& backend, int64_t buffer_size);

  /// Once `ready` has happened: host_sum += on_device. Returns the event of that. Keeps
  /// `on_device` alive until then.
  EventPtr add(const at::Tensor& host_sum, const at::Tensor& on_device, const EventPtr& ready);

 private:
  void copy_and_add(const at::Tensor& host_sum, const at::Tensor& on_device);

  std::array<at::Tensor, 2> buffers_;
  std::unique_ptr<Queue> copies_;
  std::unique_ptr<HostQueue> host_;  // last: its tasks use the members above
};

/// Takes new weights to the device while the host computes the next ones.
class Uploader {
 public:
  /// Writes elements [first, first + count) to `buffer`.
  using Producer = std::function<void(int64_t first, int64_t count, void* buffer)>;

  Uploader(Backend& backend, int64_t buffer_size, at::ScalarType dtype);

  /// Fills `on_device` from `produce`, which runs on the calling thread. The event is the arrival.
  EventPtr fill(const at::Tensor& on_device, const Producer& produce);

 private:
  struct Buffer {
    at::Tensor memory;
    EventPtr copied;
  };

  std::array<Buffer, 2> buffers_;
  size_t turn_ = 0;
  std::unique_ptr<Queue> copies_;
};

}  // namespace twinstep::optimized

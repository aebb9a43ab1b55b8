#pragma once

// Copies between the device and ordinary host memory, each through two pinned buffers: while the
// device copies one, the host works on the other.

#include "optimized/backend/backend.h"

#include <array>

namespace twinstep::optimized {

/// The elements of a staging buffer: at most 2^20, and at most a quarter of the largest piece.
int64_t staging_size(int64_t largest_piece);

struct StagingBuffer {
  at::Tensor memory;
  EventPtr free;  // what it held has been read
};

/// Adds gradients to their sums on the host, while backward goes on. No call blocks.
class Downloader {
 public:
  Downloader(Backend& backend, int64_t buffer_size);

  /// Once `ready` has happened: host_sum += on_device. Returns the event of that, until which
  /// `on_device` must stay as it is.
  EventPtr add(const at::Tensor& host_sum, const at::Tensor& on_device, const EventPtr& ready);

 private:
  std::array<StagingBuffer, 2> buffers_;
  size_t turn_ = 0;
  std::unique_ptr<Queue> copies_;
  std::unique_ptr<Queue> additions_;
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
  std::array<StagingBuffer, 2> buffers_;
  size_t turn_ = 0;
  std::unique_ptr<Queue> copies_;
};

}  // namespace twinstep::optimized

#include "optimized/zero/staging.h"

#include <algorithm>

namespace twinstep::optimized {

int64_t staging_size(int64_t largest_piece) {
  return std::clamp<int64_t>(largest_piece / 4, 1, 1 << 20);
}

Downloader::Downloader(Backend& backend, int64_t buffer_size)
    : copies_(backend.make_copy_queue()), additions_(backend.make_copy_queue()) {
  for (StagingBuffer& buffer : buffers_) {
    buffer = {backend.allocate(buffer_size, at::kFloat, Place::pinned), additions_->record()};
  }
}

EventPtr Downloader::add(const at::Tensor& host_sum, const at::Tensor& on_device,
                         const EventPtr& ready) {
  copies_->wait(ready);
  int64_t first = 0;
  for (const at::Tensor& chunk : on_device.split(buffers_[0].memory.numel())) {
    StagingBuffer& buffer = buffers_[turn_++ % 2];
    const at::Tensor staged = buffer.memory.narrow(0, 0, chunk.numel());
    copies_->wait(buffer.free);
    copies_->copy(staged, chunk);
    additions_->wait(copies_->record());
    additions_->add(host_sum.narrow(0, first, chunk.numel()), staged);
    buffer.free = additions_->record();
    first += chunk.numel();
  }
  return additions_->record();
}

Uploader::Uploader(Backend& backend, int64_t buffer_size, at::ScalarType dtype)
    : copies_(backend.make_copy_queue()) {
  for (StagingBuffer& buffer : buffers_) {
    buffer = {backend.allocate(buffer_size, dtype, Place::pinned), copies_->record()};
  }
}

EventPtr Uploader::fill(const at::Tensor& on_device, const Producer& produce) {
  int64_t first = 0;
  for (const at::Tensor& chunk : on_device.split(buffers_[0].memory.numel())) {
    StagingBuffer& buffer = buffers_[turn_++ % 2];
    buffer.free->synchronize();
    produce(first, chunk.numel(), buffer.memory.data_ptr());
    copies_->copy(chunk, buffer.memory.narrow(0, 0, chunk.numel()));
    buffer.free = copies_->record();
    first += chunk.numel();
  }
  return copies_->record();
}

}  // namespace twinstep::optimized

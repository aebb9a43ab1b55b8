#include "optimized/zero/staging.h"

#include "optimized/backend/host_sum.h"
#include "optimized/backend/span.h"

#include <algorithm>

namespace twinstep::optimized {

int64_t staging_size(int64_t largest_piece) {
  return std::clamp<int64_t>(largest_piece / 4, 1, 1 << 20);
}

Downloader::Downloader(Backend& backend, int64_t buffer_size)
    : copies_(backend.make_copy_queue()), host_(backend.make_host_queue()) {
  for (at::Tensor& buffer : buffers_) {
    buffer = backend.allocate(buffer_size, at::kFloat, Place::pinned);
  }
}

EventPtr Downloader::add(const at::Tensor& host_sum, const at::Tensor& on_device,
                         const EventPtr& ready) {
  host_->run([this, host_sum, on_device, ready] {
    copies_->wait(ready);
    copy_and_add(host_sum, on_device);
  });
  return host_->record();
}

void Downloader::copy_and_add(const at::Tensor& host_sum, const at::Tensor& on_device) {
  const Span span("download gradients");
  const std::vector<at::Tensor> chunks = on_device.split(buffers_[0].numel());
  const auto start_copy = [&](size_t i) {
    copies_->copy(buffers_[i % 2].narrow(0, 0, chunks[i].numel()), chunks[i]);
    return copies_->record();
  };
  const std::vector<at::Tensor> sums = host_sum.split(buffers_[0].numel());
  EventPtr next = start_copy(0);
  for (size_t i = 0; i < chunks.size(); ++i) {
    const EventPtr copied = next;
    if (i + 1 < chunks.size()) next = start_copy(i + 1);
    copied->synchronize();
    add_on_this_thread(sums[i], buffers_[i % 2].narrow(0, 0, chunks[i].numel()));
  }
}

Uploader::Uploader(Backend& backend, int64_t buffer_size, at::ScalarType dtype)
    : copies_(backend.make_copy_queue()) {
  for (Buffer& buffer : buffers_) {
    buffer = {backend.allocate(buffer_size, dtype, Place::pinned), copies_->record()};
  }
}

EventPtr Uploader::fill(const at::Tensor& on_device, const Producer& produce) {
  int64_t first = 0;
  for (const at::Tensor& chunk : on_device.split(buffers_[0].memory.numel())) {
    Buffer& buffer = buffers_[turn_++ % 2];
    buffer.copied->synchronize();
    produce(first, chunk.numel(), buffer.memory.data_ptr());
    copies_->copy(chunk, buffer.memory.narrow(0, 0, chunk.numel()));
    buffer.copied = copies_->record();
    first += chunk.numel();
  }
  return copies_->record();
}

}  // namespace twinstep::optimized

#include "optimized/backend/emulated/emulated_backend.h"

#include "optimized/backend/emulated/emulated_device.h"
#include "optimized/backend/gpu/fused_kernels.h"
#include "optimized/backend/gpu/fused_step_kernels.h"
#include "optimized/backend/span.h"

#include <cstring>

namespace twinstep::optimized {
namespace {

struct StreamEvent final : Event {
  explicit StreamEvent(EventPtr done) : done(std::move(done)) {}
  void synchronize(WaitSite site) override {
    const Span span(EmulatedBackend::kHostWait);
    done->synchronize(site);
  }

  EventPtr done;
};

/// As a CUDA stream does, it waits for another stream's event without the host.
class Stream final : public Queue {
 public:
  explicit Stream(std::unique_ptr<Queue> queue) : queue_(std::move(queue)) {}

  void copy(const at::Tensor& target, const at::Tensor& source) override {
    queue_->copy(target, source);
  }
  void add(const at::Tensor& sum, const at::Tensor& terms) override { queue_->add(sum, terms); }
  void wait(const EventPtr& event, WaitSite site) override {
    if (const auto* of_stream = dynamic_cast<StreamEvent*>(event.get())) {
      queue_->wait(of_stream->done, site);
    } else {
      StreamEvent(event).synchronize(site);
    }
  }
  EventPtr record() override { return std::make_shared<StreamEvent>(queue_->record()); }

 private:
  std::unique_ptr<Queue> queue_;
};

}  // namespace

EmulatedBackend::EmulatedBackend(const TrainingSpec& spec)
    : CpuBackend(spec),
      stream_(std::make_unique<Stream>(std::make_unique<InlineQueue>())),
      device_(emulated::make_device([this](int64_t size, at::ScalarType dtype) {
        return tracked(allocate_tagged(size, dtype, /*device=*/true));
      })),
      gpu_kernels_(gpu::make_kernels(spec, *this, *device_)) {
  if (spec.fused_optimizer) device_step_ = std::make_unique<gpu::FusedStepKernels>(*this, *device_);
}

at::Tensor EmulatedBackend::allocate(int64_t size, at::ScalarType dtype, Place place) {
  at::Tensor buffer = CpuBackend::allocate(size, dtype, place);
  if (size > 0) std::memset(buffer.data_ptr(), 0xff, buffer.nbytes());
  if (place != Place::device) return buffer;
  ++use_.allocations;
  return tracked(buffer);
}

at::Tensor EmulatedBackend::borrow(int64_t size, at::ScalarType dtype) {
  return tracked(CpuBackend::borrow(size, dtype));
}

at::Tensor EmulatedBackend::tracked(at::Tensor buffer) {
  buffers_.emplace_back(buffer.storage().getWeakStorageImpl());
  std::erase_if(buffers_, [](const auto& each) { return each.expired(); });
  int64_t bytes = 0;
  for (const auto& each : buffers_) {
    if (const auto storage = each.lock()) bytes += static_cast<int64_t>(storage->nbytes());
  }
  use_.peak_bytes = std::max(use_.peak_bytes, bytes);
  return buffer;
}

void EmulatedBackend::upload(const at::Tensor& on_device, const at::Tensor& on_host) {
  const Span span(emulated::kLaunch);
  on_device.copy_(on_host);
}

std::unique_ptr<Queue> EmulatedBackend::make_copy_queue() {
  return std::make_unique<Stream>(CpuBackend::make_copy_queue());
}

EventPtr EmulatedBackend::collective_event(std::function<void()> wait) {
  return std::make_shared<StreamEvent>(CpuBackend::collective_event(std::move(wait)));
}

StepKernels& EmulatedBackend::step_kernels(Place place) {
  return place == Place::device && device_step_ ? *device_step_ : CpuBackend::step_kernels(place);
}

}  // namespace twinstep::optimized

#include "optimized/backend/cpu/cpu_step_kernels.h"
#include "optimized/backend/cpu/host_queues.h"
#include "optimized/backend/cuda/cuda.h"
#include "optimized/backend/cuda/cuda_kernels.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>

namespace twinstep::optimized {
namespace {

using c10::cuda::CUDAStream;

/// An event that a stream can wait for without blocking the host.
class DeviceEvent : public Event {
 public:
  virtual void hold(const CUDAStream& stream) = 0;
};

class StreamEvent final : public DeviceEvent {
 public:
  explicit StreamEvent(const CUDAStream& stream) { event_.record(stream); }
  void synchronize(WaitSite) override { event_.synchronize(); }
  void hold(const CUDAStream& stream) override { event_.block(stream); }

 private:
  at::cuda::CUDAEvent event_;
};

// On CUDA tensors, c10d's wait() makes the current stream wait. Gloo's blocks the host first.
class CollectiveEvent final : public DeviceEvent {
 public:
  CollectiveEvent(std::function<void()> wait, CUDAStream compute)
      : wait_(std::move(wait)), compute_(compute) {}
  void synchronize(WaitSite) override {
    hold(compute_);
    compute_.synchronize();
  }
  void hold(const CUDAStream& stream) override {
    const c10::cuda::CUDAStreamGuard current(stream);
    wait_();
  }

 private:
  std::function<void()> wait_;
  CUDAStream compute_;
};

class StreamQueue final : public Queue {
 public:
  explicit StreamQueue(std::function<CUDAStream()> stream) : stream_(std::move(stream)) {}

  // The caller keeps both tensors alive until it has seen the copy end.
  void copy(const at::Tensor& target, const at::Tensor& source) override {
    const CUDAStream stream = stream_();
    const c10::cuda::CUDAGuard device(stream.device());  // a worker thread starts on device 0
    C10_CUDA_CHECK(cudaMemcpyAsync(target.data_ptr(), source.const_data_ptr(), source.nbytes(),
                                   cudaMemcpyDefault, stream));
  }
  void wait(const EventPtr& event, WaitSite site) override {
    if (auto* on_device = dynamic_cast<DeviceEvent*>(event.get())) {
      on_device->hold(stream_());
    } else {
      event->synchronize(site);
    }
  }
  EventPtr record() override { return std::make_shared<StreamEvent>(stream_()); }

 private:
  std::function<CUDAStream()> stream_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(c10::DeviceIndex index)
      : device_(at::kCUDA, index), compute_([this] { return current_stream(); }) {}

  at::Tensor allocate(int64_t size, at::ScalarType dtype, Place place) override {
    const auto options = at::TensorOptions(dtype);
    if (place == Place::device) return at::empty({size}, options.device(device_));
    return at::empty({size}, options.pinned_memory(place == Place::pinned));
  }
  bool on_device(const at::Tensor& tensor) const override { return tensor.is_cuda(); }

  Queue& compute() override { return compute_; }
  std::unique_ptr<Queue> make_copy_queue() override {
    const CUDAStream own = c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device_.index());
    return std::make_unique<StreamQueue>([own] { return own; });
  }
  std::unique_ptr<HostQueue> make_host_queue() override { return std::make_unique<WorkerQueue>(); }
  EventPtr collective_event(std::function<void()> wait) override {
    return std::make_shared<CollectiveEvent>(std::move(wait), current_stream());
  }

  Kernels& kernels() override { return kernels_; }
  StepKernels& step_kernels(Place place) override {
    if (place == Place::device) return device_step_;
    return host_step_;
  }

 private:
  // Kernels and ATen run on whichever stream the caller has made current, so events must follow it.
  CUDAStream current_stream() const { return c10::cuda::getCurrentCUDAStream(device_.index()); }

  at::Device device_;
  StreamQueue compute_;
  CudaKernels kernels_;
  CudaStepKernels device_step_;
  CpuStepKernels host_step_;
};

}  // namespace

CudaDevices find_cuda_devices() {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return {.why_none = fmt::format("CUDA finds none: {}", cudaGetErrorString(error))};
  }
  CudaDevices devices{.why_none = "CUDA finds none"};
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
    devices.names.emplace_back(properties.name);
  }
  return devices;
}

std::unique_ptr<Backend> make_cuda_backend(int index) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  return std::make_unique<CudaBackend>(static_cast<c10::DeviceIndex>(index));
}

}  // namespace twinstep::optimized

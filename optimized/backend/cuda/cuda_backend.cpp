#include "optimized/backend/cpu/cpu_step_kernels.h"
#include "optimized/backend/cpu/host_queues.h"
#include "optimized/backend/cuda/cuda.h"
#include "optimized/backend/cuda/cuda_device.h"
#include "optimized/backend/gpu/fused_kernels.h"
#include "optimized/backend/gpu/fused_step_kernels.h"
#include "optimized/backend/host_sum.h"
#include "optimized/backend/torch_step_kernels.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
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

/// An addition that a stream hands to a thread of the driver's. That thread may call nothing of
/// CUDA, so this holds no tensor, whose release might.
struct HostAddition {
  float* sum;
  const float* terms;
  int64_t size;

  static void run(void* queued) {
    constexpr int64_t kElementsPerThread = 32768;
    const std::unique_ptr<HostAddition> own(static_cast<HostAddition*>(queued));
    at::parallel_for(0, own->size, kElementsPerThread, [&](int64_t begin, int64_t end) {
      add_on_this_thread(own->sum + begin, own->terms + begin, end - begin);
    });
  }
};

class StreamQueue final : public Queue {
 public:
  explicit StreamQueue(std::function<CUDAStream()> stream) : stream_(std::move(stream)) {}

  // The caller keeps the tensors alive until it has seen the work end.
  void copy(const at::Tensor& target, const at::Tensor& source) override {
    C10_CUDA_CHECK(cudaMemcpyAsync(target.data_ptr(), source.const_data_ptr(), source.nbytes(),
                                   cudaMemcpyDefault, stream_()));
  }
  void add(const at::Tensor& sum, const at::Tensor& terms) override {
    C10_CUDA_CHECK(cudaLaunchHostFunc(
        stream_(), HostAddition::run,
        new HostAddition{sum.data_ptr<float>(), terms.const_data_ptr<float>(), terms.numel()}));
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

// LibTorch's own pinned memory comes in powers of two, which could nearly double a gradient's.
at::Tensor allocate_pinned(int64_t size, at::ScalarType dtype) {
  void* memory = nullptr;
  C10_CUDA_CHECK(cudaHostAlloc(&memory, std::max<size_t>(size * c10::elementSize(dtype), 1),
                               cudaHostAllocPortable));
  const auto release = [](void* pinned) { C10_CUDA_IGNORE_ERROR(cudaFreeHost(pinned)); };
  return at::from_blob(memory, {size}, release, dtype);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(c10::DeviceIndex index, const TrainingSpec& spec)
      : device_(at::kCUDA, index),
        compute_([this] { return current_stream(); }),
        kernels_(gpu::make_kernels(spec, *this, *gpu_)),
        host_step_(make_host_step_kernels(spec.fused_optimizer)) {
    if (spec.fused_optimizer) {
      device_step_ = std::make_unique<gpu::FusedStepKernels>(*this, *gpu_);
    } else {
      device_step_ = std::make_unique<TorchStepKernels>(device_);
    }
  }

  at::Tensor allocate(int64_t size, at::ScalarType dtype, Place place) override {
    if (place == Place::pinned) return allocate_pinned(size, dtype);
    return at::empty({size}, at::TensorOptions(dtype).device(
                                 place == Place::device ? device_ : at::Device(at::kCPU)));
  }
  // The caching allocator keeps the block, and cuts later requests from it.
  void set_aside(int64_t bytes) override { allocate(bytes, at::kByte, Place::device); }
  bool on_device(const at::Tensor& tensor) const override { return tensor.is_cuda(); }
  std::optional<MemoryUse> memory_use() const override {
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device_.index());
    return MemoryUse{stats.allocated_bytes.front().peak, stats.num_device_alloc};
  }
  void forget_peak() override { c10::cuda::CUDACachingAllocator::resetPeakStats(device_.index()); }

  // LibTorch lends the pinned buffer again only when the copy has ended.
  void upload(const at::Tensor& on_device, const at::Tensor& on_host) override {
    const at::Tensor pinned = at::empty(on_host.sizes(), on_host.options().pinned_memory(true));
    on_device.copy_(pinned.copy_(on_host), /*non_blocking=*/true);
  }

  Queue& compute() override { return compute_; }
  std::unique_ptr<Queue> make_copy_queue() override {
    const CUDAStream own = c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device_.index());
    return std::make_unique<StreamQueue>([own] { return own; });
  }
  std::unique_ptr<HostQueue> make_host_queue() override { return std::make_unique<WorkerQueue>(); }
  std::unique_ptr<HostQueue> make_update_queue() override {
    std::unique_ptr<HostQueue> queue = make_host_queue();
    queue->run([index = device_.index()] { c10::cuda::set_device(index); });
    return queue;
  }
  EventPtr collective_event(std::function<void()> wait) override {
    return std::make_shared<CollectiveEvent>(std::move(wait), current_stream());
  }

  Kernels& kernels() override { return *kernels_; }
  StepKernels& step_kernels(Place place) override {
    return place == Place::device ? *device_step_ : *host_step_;
  }

 private:
  // Kernels and ATen run on whichever stream the caller has made current, so events must follow it.
  CUDAStream current_stream() const { return c10::cuda::getCurrentCUDAStream(device_.index()); }

  at::Device device_;
  StreamQueue compute_;
  std::unique_ptr<gpu::Device> gpu_ = gpu::make_cuda_device();
  std::unique_ptr<Kernels> kernels_;
  std::unique_ptr<StepKernels> device_step_;
  std::unique_ptr<StepKernels> host_step_;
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

std::unique_ptr<Backend> make_cuda_backend(int index, const TrainingSpec& spec) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  return std::make_unique<CudaBackend>(static_cast<c10::DeviceIndex>(index), spec);
}

}  // namespace twinstep::optimized

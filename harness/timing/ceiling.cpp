#include "harness/timing/ceiling.h"

#include "harness/io/stopwatch.h"
#include "harness/timing/threads.h"
#include "optimized/backend/cpu/cpu_backend.h"
#include "optimized/backend/cpu/matmul.h"
#include "optimized/backend/cuda/cuda.h"

#include <ATen/Parallel.h>

#include <map>

namespace twinstep {
namespace {

using optimized::Place;

constexpr int kRepeats = 8;  // the first also warms up

template <typename Body>
double best_seconds(optimized::Backend& backend, const Body& body) {
  double best = INFINITY;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const Stopwatch stopwatch;
    body(repeat);
    backend.compute().record()->synchronize();
    best = std::min(best, stopwatch.seconds());
  }
  return best;
}

double best_rate(optimized::Backend& backend, Precision precision, int64_t size) {
  const auto matrix = [&](at::ScalarType dtype) {
    return backend.allocate(size * size, dtype, Place::device).view({size, size});
  };
  const at::Tensor operand = matrix(dtype_of(precision)).uniform_(-1, 1);
  const at::Tensor out = matrix(at::kFloat);
  return 2 * std::pow(size, 3) / best_seconds(backend, [&](int repeat) {
           backend.kernels().matmul(out, operand, repeat % 2 == 0 ? operand : operand.t(),
                                    /*accumulate=*/false);
         });
}

double measure(Device device, Precision precision) {
  if (device == Device::cuda) return best_rate(*optimized::make_cuda_backend(0), precision, 8192);
  // size^3 grows with the threads, so that each has the same work on any machine.
  const int64_t size = 384 * std::lround(3.2 * std::cbrt(at::get_num_threads()));
  double best = 0;
  for (const auto library :
       {MatmulLibrary::highway, MatmulLibrary::onednn, MatmulLibrary::libtorch}) {
    if (library == MatmulLibrary::onednn && !optimized::has_onednn()) continue;
    optimized::CpuBackend backend({.matmul = library});
    best = std::max(best, best_rate(backend, precision, size));
  }
  rest_threads();
  return best;
}

}  // namespace

double ceiling_of_run(const TrainingSpec& training, bool again) {
  static std::map<std::tuple<Device, Precision, int>, double> measured;
  double& one = measured[{training.device, training.precision, at::get_num_threads()}];
  if (one == 0 || again) one = std::max(one, measure(training.device, training.precision));
  if (training.device == Device::cpu) return one;
  const size_t gpus = optimized::find_cuda_devices().names.size();
  return one * static_cast<double>(std::min<size_t>(gpus, training.zero.ranks));
}

double memory_ceiling(Device device) {
  constexpr int64_t kFloats = 64 << 20;
  const auto backend = device == Device::cuda ? optimized::make_cuda_backend(0)
                                              : std::make_unique<optimized::CpuBackend>();
  const at::Tensor a = backend->allocate(kFloats, at::kFloat, Place::device).zero_();
  const at::Tensor b = backend->allocate(kFloats, at::kFloat, Place::device).zero_();
  const auto bytes = static_cast<double>(a.nbytes());
  const double best = std::max(3 * bytes / best_seconds(*backend, [&](int) { a.add_(b); }),
                               2 * bytes / best_seconds(*backend, [&](int) { a.neg_(); }));
  rest_threads();
  return best;
}

}  // namespace twinstep

#pragma once

// What the Google Benchmark cases share. A case is named OPERATION/IMPLEMENTATION/..., and `plain`
// or `reference` is what the others stand beside.

#include "optimized/backend/cpu/cpu_backend.h"
#include "optimized/backend/cuda/cuda.h"

#include <benchmark/benchmark.h>
#include <fmt/format.h>

namespace twinstep::testing {

using BackendPtr = std::shared_ptr<optimized::Backend>;

/// "cpu", and "cuda" where there is a GPU.
inline std::map<std::string, BackendPtr> devices() {
  std::map<std::string, BackendPtr> found{{"cpu", std::make_shared<optimized::CpuBackend>()}};
  if (!optimized::find_cuda_devices().names.empty())
    found["cuda"] = optimized::make_cuda_backend(0);
  return found;
}

/// What one iteration has to do, whatever an implementation does beyond that.
struct Work {
  double flops = 0;
  double bytes = 0;
};

/// Warms `body` up, then times it until the device is done.
inline void measure(benchmark::State& state, Work work, const std::function<void()>& body,
                    optimized::Backend* backend = nullptr) {
  const auto finished = [&] {
    body();
    if (backend != nullptr) backend->compute().record()->synchronize();
  };
  finished();
  for ([[maybe_unused]] const auto iteration : state) finished();
  constexpr auto kRate = benchmark::Counter::kIsIterationInvariantRate;
  if (work.flops > 0) state.counters["FLOP/s"] = {work.flops, kRate};
  if (work.bytes > 0) state.SetBytesProcessed(state.iterations() * std::llround(work.bytes));
}

template <typename... Arguments>
auto* add_case(const std::string& name, Arguments&&... arguments) {
  // NOLINTNEXTLINE(readability-redundant-string-cstr): Google Benchmark 1.7 takes no std::string
  return benchmark::RegisterBenchmark(name.c_str(), std::forward<Arguments>(arguments)...)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

void add_kernel_cases();
void add_accumulation_cases();
void add_zero_cases();

}  // namespace twinstep::testing

// Each operation of each back end against its definition in fp64.

#include "harness/testing/conformance/operations.h"
#include "harness/testing/thread_ranks.h"
#include "optimized/backend/cuda/cuda.h"
#include "optimized/backend/emulated/emulated_backend.h"
#include "optimized/backend/emulated/grid.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

constexpr std::array kAllPrecisions{Precision::fp32, Precision::bf16, Precision::fp16};

TrainingSpec kernels_of(Device device, bool fused, Precision precision) {
  return {.precision = precision,
          .device = device,
          .fused_kernels = fused,
          .fused_optimizer = fused,
          .deterministic = true};
}

/// Returns a digest of the results' bits.
size_t expect_conformance(const TrainingSpec& spec) {
  const std::unique_ptr<Backend> backend = backend_for(spec);
  size_t digest = 0;
  for (const auto& [name, operation] : conformance_operations()) {
    Trial trial(*backend, spec);
    operation(trial);
    EXPECT_EQ(trial.problems(), "") << name;
    digest ^= trial.digest();
  }
  return digest;
}

TEST(Conformance, OfTheCpuKernelsOnEverySimdTarget) {
  for_each_simd_target([] {
    for (const Precision precision : kAllPrecisions) {
      expect_conformance(kernels_of(Device::cpu, /*fused=*/true, precision));
    }
  });
}

TEST(Conformance, OfTheAtenCalls) {
  for (const Precision precision : kAllPrecisions) {
    expect_conformance(kernels_of(Device::cpu, /*fused=*/false, precision));
    expect_conformance(kernels_of(Device::emulated, /*fused=*/false, precision));
  }
}

TEST(Conformance, OfTheCudaKernelsOnTheHostInAnyOrderOfThreads) {
  for (const Precision precision : kAllPrecisions) {
    const TrainingSpec spec = kernels_of(Device::emulated, /*fused=*/true, precision);
    emulated::launch_next_descending(false);
    const size_t digest = expect_conformance(spec);
    if (precision != Precision::fp32) continue;  // it has the most bits to differ in
    emulated::launch_next_descending(true);
    EXPECT_EQ(expect_conformance(spec), digest);
  }
}

void expect_conformance_on_a_gpu_twice(bool fused) {
  for (const Precision precision : kAllPrecisions) {
    const TrainingSpec spec = kernels_of(Device::cuda, fused, precision);
    EXPECT_EQ(expect_conformance(spec), expect_conformance(spec)) << name_of(precision);
  }
}

TEST(Conformance, OnAGpuOfOurKernelsWithTheSameBitsEachTime) {
  TWINSTEP_NEEDS_GPU();
  expect_conformance_on_a_gpu_twice(/*fused=*/true);
}

TEST(Conformance, OnAGpuOfTheAtenCallsWithTheSameBitsEachTime) {
  TWINSTEP_NEEDS_GPU();
  expect_conformance_on_a_gpu_twice(/*fused=*/false);
}

// The calls of __syncthreads() in the kernels, as "file:line".
std::vector<std::string> barriers_in_source() {
  std::vector<std::string> sites;
  const Path folder = Path(TWINSTEP_SOURCE_DIR) / "optimized/backend/gpu/kernels";
  for (const Path& file : std::filesystem::directory_iterator(folder)) {
    std::ifstream source(file);
    int number = 1;
    for (std::string line; std::getline(source, line); ++number) {
      if (line.find("__syncthreads(") == std::string::npos) continue;
      sites.push_back(fmt::format("{}:{}", file.filename().string(), number));
    }
  }
  return sites;
}

bool some_operation_fails() {
  const TrainingSpec spec = kernels_of(Device::emulated, /*fused=*/true, Precision::fp32);
  for (const char* name : {"column sums", "cross entropy", "heads", "norms"}) {
    EmulatedBackend backend(spec);
    Trial trial(backend, spec);
    try {
      conformance_operations().at(name)(trial);
    } catch (const RunError&) {
      return true;  // the threads have parted ways
    }
    if (!trial.problems().empty()) return true;
  }
  return false;
}

TEST(Conformance, FailsWithoutAnyOneOfTheKernelsBarriers) {
  const std::vector<std::string> sites = barriers_in_source();
  EXPECT_GE(sites.size(), 5);
  for (const std::string& site : sites) {
    const emulated::DroppedBarrier dropped(site);
#ifdef TWINSTEP_SANITIZE_THREAD
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_DEATH(some_operation_fails(), "data race") << site;
#else
    EXPECT_TRUE(some_operation_fails()) << site;
#endif
  }
}

}  // namespace
}  // namespace twinstep::optimized

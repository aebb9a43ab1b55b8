// Small kernels, right and wrong, on the test device.

#include "harness/testing/conformance/trial.h"
#include "harness/testing/fixtures.h"
#include "optimized/backend/emulated/emulated_backend.h"
#include "optimized/backend/emulated/layer.h"
#include "optimized/backend/gpu/kernels/sums.cuh"
#include "optimized/model/workspace.h"

#include <ATen/TensorOperators.h>

namespace twinstep::optimized::gpu {
namespace {

using namespace twinstep::testing;

std::string refusal(const Grid& grid, const std::function<void()>& body) {
  try {
    emulated::run_grid(grid, body);
  } catch (const RunError& error) {
    return error.what();
  }
  return "";
}

TEST(EmulatedGrid, RunsEachThreadOfEachBlockOnce) {
  std::vector<int> visits(3 * 2 * 64);
  emulated::run_grid({3, 2, 64}, [&] {
    ++visits[(blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x];
  });
  EXPECT_THAT(visits, ::testing::Each(1));
}

TEST(EmulatedGrid, RefusesWhatAGpuWouldOrLeavesUndefined) {
  EXPECT_THAT(refusal({0, 1, 32}, [] {}), HasSubstr("cannot run as 0 x 1 blocks"));
  EXPECT_THAT(refusal({1, 1, 2048}, [] {}), HasSubstr("of 2048 threads"));
  const auto divergent_barrier = [] {
    if (threadIdx.x < 32) __syncthreads();
  };
  EXPECT_THAT(refusal({1, 1, 64}, divergent_barrier),
              AllOf(HasSubstr("the barrier at grid_test.cpp:"), HasSubstr("thread 32 its end")));
  const auto divergent_shuffle = [] {
    if (threadIdx.x != 5) warp_reduce(1.0F);
  };
  EXPECT_THAT(refusal({1, 1, 32}, divergent_shuffle), HasSubstr("the shuffle at sums.cuh:"));
  const Packed<float, 16> memory{};
  EXPECT_THAT(refusal({1, 1, 32}, [&] { load<true>(memory.at + 1, 8); }), HasSubstr("misaligned"));
  EXPECT_EQ(refusal({1, 1, 64}, [] { block_reduce(1.0F); }), "");
}

struct Increment {
  const float* from;
  float* to;
  int count;
};

template <int kOneTooMany>
__global__ void add_one(const Increment a) {
  const auto column = static_cast<int>(threadIdx.x * kPerThread);
  const int count = a.count - column + kOneTooMany;
  const Values<> x = load<false>(a.from + column, count);
  store<false>(plus(x, {{1, 1, 1, 1, 1, 1, 1, 1}}), a.to + column, count);
}

std::string problems_of(void (*kernel)(Increment)) {
  EmulatedBackend backend;
  Trial trial(backend, {});
  const at::Tensor from = trial.random({22}, at::kFloat).narrow(0, 0, 21);
  const at::Tensor to = trial.blank({21}, at::kFloat);
  launch(kernel, {1, 1, 32}, {from.data_ptr<float>(), to.data_ptr<float>(), 21}, {});
  trial.expect("the sum", to, exact(from) + 1);
  return trial.problems();
}

TEST(EmulatedGrid, AnIndexPastTheEndIsCaught) {
  EXPECT_EQ(problems_of(add_one<0>), "");
  EXPECT_THAT(problems_of(add_one<1>), HasSubstr("it wrote beside an operand"));
#ifdef TWINSTEP_SANITIZE_ADDRESS
  // Also within the workspace, which is one allocation.
  EmulatedBackend backend;
  Workspace workspace(backend);
  workspace.reserve(4096);
  auto* row = workspace.take(1, 64).data_ptr<float>();
  workspace.take(1, 64);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(launch(add_one<1>, {1, 1, 32}, {row, row, 64}, {}), "use-after-poison");
#endif
}

}  // namespace
}  // namespace twinstep::optimized::gpu

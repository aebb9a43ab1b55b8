#include "optimized/backend/cpu/matmul.h"

#include "harness/testing/thread_ranks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

// Small integers, so that every sum is exact in any order, and the result must be equal.
template <typename Multiply>
void expect_exact_products(const Multiply& multiply, at::ScalarType dtype, int64_t m, int64_t n,
                           int64_t k) {
  const at::Generator generator = at::detail::createCPUGenerator(m * n + k);
  const auto matrix = [&](int64_t rows, int64_t columns, bool transposed, at::ScalarType type) {
    const at::Tensor flat = at::randint(-2, 3, {rows * columns + 1}, generator).to(type);
    // Only where bf16 pairs lie as words do are they read in place.
    const at::Tensor misaligned = flat.narrow(0, k % 4 == 0 ? 0 : 1, rows * columns);
    return transposed ? misaligned.view({columns, rows}).t() : misaligned.view({rows, columns});
  };
  for (int form = 0; form < 8; ++form) {
    const bool accumulate = (form & 4) != 0;
    const at::Tensor a = matrix(m, k, (form & 1) != 0, dtype);
    const at::Tensor b = matrix(k, n, (form & 2) != 0, dtype);
    const at::Tensor out = matrix(m, n, false, at::kFloat);
    const at::Tensor expected = a.to(at::kFloat).mm(b.to(at::kFloat)) + out * accumulate;
    if (!accumulate) out.fill_(NAN);
    multiply(out, a, b, accumulate);
    ASSERT_TRUE(out.equal(expected)) << fmt::format("{} x {} x {}, form {}", m, n, k, form);
  }
}

void ours(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, bool accumulate) {
  highway_matmul(out, a, b, accumulate);
}

TEST(CpuMatmul, OurKernelIsExactOnEveryTargetShapeAndLayout) {
  for_each_simd_target([] {
    std::mt19937_64 random(1);
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
      for (int trial = 0; trial < 30; ++trial) {
        expect_exact_products(ours, dtype, pick(random, 1, 20), pick(random, 1, 150),
                              pick(random, 1, 40));
      }
      // Past the block sizes of each dimension.
      expect_exact_products(ours, dtype, 3101, 19, 21);
      expect_exact_products(ours, dtype, 25, 403, 1100);
      expect_exact_products(ours, dtype, 13, 2113, 9);
      expect_exact_products(ours, dtype, 103, 700, 530);
    }
  });
}

TEST(CpuMatmul, OurKernelGivesTheSameBitsOnAnyNumberOfThreads) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const at::Tensor a = at::randn({70, 1100}, generator);
  const at::Tensor b = at::randn({1100, 600}, generator);
  const int threads = at::get_num_threads();
  std::vector<at::Tensor> results;
  for (const int count : {1, 2, 5}) {  // the last shares slabs; the others take blocks of their own
    at::set_num_threads(count);
    highway_matmul(results.emplace_back(a.new_empty({70, 600})), a, b, /*accumulate=*/false);
    EXPECT_TRUE(results.back().equal(results[0])) << count;
  }
  at::set_num_threads(threads);
}

TEST(CpuMatmul, TheOtherLibrariesAreExactToo) {
  std::mt19937_64 random(2);
  for (const MatmulLibrary library : {MatmulLibrary::libtorch, MatmulLibrary::onednn}) {
    if (library == MatmulLibrary::onednn && !has_onednn()) continue;
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
      for (int trial = 0; trial < 12; ++trial) {
        const auto size = [&](int bit) { return (trial & bit) != 0 ? 1 : pick(random, 2, 60); };
        const int64_t m = size(1);
        const int64_t n = size(2);
        expect_exact_products(std::bind_front(cpu_matmul, library), dtype, m, n, size(4));
      }
    }
  }
}

// oneDNN emulates the bf16 instructions on any AVX-512 processor, so that route can run there too.
TEST(CpuMatmul, OneDnnIsExactOnBf16Operands) {
  if (!has_onednn() || !__builtin_cpu_supports("avx512vl")) GTEST_SKIP() << "it needs AVX-512";
  for (const auto& [m, n, k] : {std::array{1, 1, 1}, {7, 1, 33}, {1, 19, 5}, {70, 131, 259}}) {
    expect_exact_products(onednn_matmul, at::kBFloat16, m, n, k);
  }
}

}  // namespace
}  // namespace twinstep::optimized

#include "harness/io/paging.h"

#include "harness/io/errors.h"
#include "harness/io/safetensors.h"
#include "harness/testing/fixtures.h"

#include <ATen/ops/full.h>

namespace twinstep {
namespace {

using namespace testing;

constexpr int64_t kBudget = 6 << 20;
constexpr int64_t kElements = 1 << 18;  // a sixth of that

bool lies_in_a_file(const at::Tensor& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const uintptr_t begin = std::stoull(line, nullptr, 16);
    const uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    if (begin <= address && address < end) return line.find('/') != std::string::npos;
  }
  return false;
}

TEST(Paging, WhatExceedsTheBudgetGoesToFilesAndOutlivesIt) {
  std::vector<at::Tensor> tensors;
  {
    const Paging paging(kBudget);
    for (int i = 0; i < 20; ++i) tensors.push_back(at::full({kElements}, i, at::kFloat));
  }
  EXPECT_EQ(std::ranges::count_if(tensors, lies_in_a_file), 14);
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(tensors[i].equal(at::full({kElements}, i, at::kFloat)));
  EXPECT_FALSE(lies_in_a_file(at::full({10 * kElements}, 1, at::kFloat)));
}

TEST(Paging, AFreedBlockServesATensorOfAboutItsSize) {
  const Paging paging(kBudget);
  const auto address_of = [](int64_t elements) {
    return reinterpret_cast<uintptr_t>(at::full({elements}, 1, at::kFloat).const_data_ptr());
  };
  const uintptr_t first = address_of(kElements);
  EXPECT_NE(address_of(kElements / 4), first);
  EXPECT_EQ(address_of(kElements - 1000), first);
}

TEST(Paging, ALargeFilesTensorsAreMapped) {
  const Scratch scratch;
  const TensorMap tensors{{"a", at::full({3}, 1.0)}, {"b", at::full({kElements, 2}, 2.0)}};
  write_safetensors(scratch.path() / "large", tensors);
  const Paging paging(kBudget);
  const TensorMap found = SafetensorsFile(scratch.path() / "large").read_all();
  for (const auto& [name, tensor] : tensors) {
    EXPECT_TRUE(found.at(name).equal(tensor));
    EXPECT_EQ(lies_in_a_file(found.at(name)), name == "b");
  }
}

TEST(Paging, ADiskThatIsTooSmallIsAnError) {
  const Paging paging(kBudget);
  EXPECT_THAT([] { lasting_empty({int64_t{1} << 60}, at::kByte); },
              ::testing::ThrowsMessage<RunError>(HasSubstr("set TMPDIR")));
}

}  // namespace
}  // namespace twinstep

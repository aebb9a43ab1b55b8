#include "optimized/backend/cpu/cpu_memory.h"

#include <gtest/gtest.h>

namespace twinstep::optimized {
namespace {

TEST(BufferCache, LendsABufferAgainOnlyWhenItsLastViewIsGone) {
  auto cache = std::make_shared<BufferCache>();
  at::Tensor view = cache->borrow(100, at::kFloat).fill_(3).narrow(0, 0, 10);
  const void* first = view.data_ptr();
  EXPECT_TRUE(is_tagged_device(view));
  const at::Tensor second = cache->borrow(100, at::kFloat);
  EXPECT_NE(second.data_ptr(), first);

  view.reset();
  EXPECT_NE(cache->borrow(101, at::kFloat).data_ptr(), first);
  const at::Tensor again = cache->borrow(100, at::kFloat);
  EXPECT_EQ(again.data_ptr(), first);
  cache.reset();
  EXPECT_EQ(again.sum().item<float>(), 300);
}

}  // namespace
}  // namespace twinstep::optimized

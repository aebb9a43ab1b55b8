#include "harness/io/out_of_memory.h"

#include "harness/testing/fixtures.h"

#include <ATen/ops/empty.h>

namespace twinstep {
namespace {

using namespace testing;

TEST(OutOfMemory, IsSaidInOurOwnWords) {
#if defined(TWINSTEP_SANITIZE_ADDRESS) || defined(TWINSTEP_SANITIZE_THREAD)
  GTEST_SKIP() << "the sanitizer ends a process that asks for so much";
#endif
  try {
    at::empty({int64_t{1} << 55});
    FAIL() << "no machine has so much";
  } catch (const std::exception& error) {
    EXPECT_THAT(message_of(error), AllOf(HasSubstr("out of memory: this command needs more than"),
                                         Not(HasSubstr("Allocator"))));
  }
  EXPECT_TRUE(is_out_of_memory(std::bad_alloc()));
  EXPECT_FALSE(is_out_of_memory(RunError("the disk is full")));
}

}  // namespace
}  // namespace twinstep

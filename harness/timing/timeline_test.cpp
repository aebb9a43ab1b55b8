#include "harness/timing/timeline.h"

#include "harness/testing/fixtures.h"
#include "optimized/backend/span.h"

#include <thread>

namespace twinstep {
namespace {

using namespace twinstep::testing;
using optimized::Span;
using ::testing::Pair;

TEST(Timeline, RecordsSpansInOrderOnEveryThreadAndOnlyWhileAsked) {
  const auto step = [] {
    const Span outer("outer");
    const Span inner("inner");
    std::thread([] { const Span aside("aside"); }).join();
  };
  step();
  int settled = 0;
  const Timeline timeline = record_timeline(step, [&] { ++settled; });
  step();

  std::vector<std::pair<std::string, int>> found;
  for (const TimedSpan& span : timeline) found.emplace_back(span.name, span.thread);
  EXPECT_THAT(found,
              ElementsAre(Pair("step", 0), Pair("outer", 0), Pair("inner", 0), Pair("aside", 1)));
  EXPECT_EQ(settled, 5);  // at both ends of its own two spans, and after the step
}

TEST(Timeline, TellsHowMuchOfAnUpdateWasWaitedFor) {
  const UpdateSeconds seconds = time_of_update({{{"step", 0, 0, 30},
                                                 {"overlapped update", 1, 0, 10},
                                                 {"update", 1, 0, 9},
                                                 {"wait for update", 0, 1, 4},
                                                 {"gradient norm", 1, 20, 22},
                                                 {"reduce gradients", 0, 21, 23},
                                                 {"update", 0, 24, 26}}});
  EXPECT_EQ(seconds.all, 10 + 2 + 2);
  EXPECT_EQ(seconds.waited, 3 + 1 + 2);
}

TEST(Timeline, SharesAddUpToTheStepAndAverageTheRanks) {
  const std::vector<Timeline> ranks{{{"step", 0, 0, 20},
                                     {"forward", 0, 1, 7},
                                     {"matmul", 0, 1, 5},
                                     {"all_reduce", 1, 2, 19},
                                     {"backward", 0, 7, 19},
                                     {"matmul", 0, 8, 16},
                                     {"wait", 0, 16, 18}},
                                    {{"step", 0, 0, 20}, {"backward", 0, 0, 20}}};
  EXPECT_THAT(time_by_phase(ranks),
              ElementsAre(Pair("backward", 16), Pair("forward", 3), Pair("other", 1)));
  EXPECT_THAT(time_by_operation(ranks),
              ElementsAre(Pair("other", 13), Pair("matmul", 6), Pair("wait", 1)));

  const Json event = chrome_trace(ranks)["traceEvents"][4];
  EXPECT_EQ(event, Json::parse(R"({"name": "all_reduce", "ph": "X", "pid": 0, "tid": 1,
                                   "ts": 2e6, "dur": 17e6})"));
}

}  // namespace
}  // namespace twinstep

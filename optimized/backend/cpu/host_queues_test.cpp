#include "optimized/backend/cpu/host_queues.h"

#include "harness/testing/fixtures.h"

#include <future>

namespace twinstep::optimized {
namespace {

TEST(WorkerQueue, RunsInOrderBesideTheCallerAndAfterWhatItWaitsFor) {
  std::promise<void> gate;
  std::vector<int> order;
  WorkerQueue first;
  WorkerQueue second;
  first.run([&] { gate.get_future().wait(); });
  first.run([&] { order.push_back(2); });
  second.wait(first.record());
  second.run([&] { order.push_back(3); });
  order.push_back(1);  // reached although `first` is blocked
  gate.set_value();
  second.record()->synchronize();
  EXPECT_THAT(order, testing::ElementsAre(1, 2, 3));
}

TEST(WorkerQueue, HandsAFailureToWhoeverWaits) {
  WorkerQueue queue;
  bool went_on = false;
  queue.run([] { throw RunError("a peer is gone"); });
  queue.run([&] { went_on = true; });
  EXPECT_THROW(queue.record()->synchronize(), RunError);
  EXPECT_FALSE(went_on);
}

}  // namespace
}  // namespace twinstep::optimized

#include "optimized/backend/cpu/host_queues.h"

#include <future>

namespace twinstep::optimized {
namespace {

struct FunctionEvent final : Event {
  explicit FunctionEvent(std::function<void()> wait) : wait(std::move(wait)) {}
  void synchronize(WaitSite) override { wait(); }

  std::function<void()> wait;
};

struct PromisedEvent final : Event {
  void synchronize(WaitSite) override { done.get(); }

  std::promise<void> promise;
  std::shared_future<void> done = promise.get_future();
};

}  // namespace

EventPtr event_from(std::function<void()> wait) {
  return std::make_shared<FunctionEvent>(std::move(wait));
}

EventPtr InlineQueue::record() {
  return event_from([] {});
}

EventPtr LateQueue::record() {
  return event_from([this, end = begun_ + tasks_.size()] {
    while (begun_ < end) {
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      ++begun_;
      task();
    }
  });
}

WorkerQueue::WorkerQueue() : worker_([this] { work(); }) {}

WorkerQueue::~WorkerQueue() {
  push(nullptr);
  worker_.join();
}

void WorkerQueue::run(std::function<void()> task) {
  push([this, task = std::move(task)] {
    try {
      if (!failure_) task();
    } catch (...) {
      failure_ = std::current_exception();
    }
  });
}

EventPtr WorkerQueue::record() {
  auto event = std::make_shared<PromisedEvent>();
  push([this, event] {
    if (failure_) {
      event->promise.set_exception(failure_);
    } else {
      event->promise.set_value();
    }
  });
  return event;
}

void WorkerQueue::push(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  pushed_.notify_one();
}

void WorkerQueue::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    pushed_.wait(lock, [this] { return !tasks_.empty(); });
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    if (!task) return;
    task();
  }
}

}  // namespace twinstep::optimized

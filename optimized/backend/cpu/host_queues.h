#pragma once

#include "optimized/backend/queue.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace twinstep::optimized {

/// An event that calls `wait` each time it is waited for.
EventPtr event_from(std::function<void()> wait);

/// Runs each task at once, on the caller's thread: the CPU's compute queue.
class InlineQueue final : public HostQueue {
 public:
  void run(std::function<void()> task) override { task(); }
  EventPtr record() override;
};

/// Runs a task only when a later event is waited for, on the thread that waits: the worst timing
/// there can be. It is for one thread at a time, and must outlive its events.
class LateQueue : public HostQueue {
 public:
  void run(std::function<void()> task) override { tasks_.push_back(std::move(task)); }
  EventPtr record() override;

 private:
  std::deque<std::function<void()>> tasks_;
  size_t begun_ = 0;
};

/// Runs tasks in order on a thread of its own. Once one throws, the rest are dropped and every
/// later event rethrows.
class WorkerQueue final : public HostQueue {
 public:
  WorkerQueue();
  /// Finishes the queued tasks first.
  ~WorkerQueue() override;

  void run(std::function<void()> task) override;
  EventPtr record() override;

 private:
  void push(std::function<void()> task);
  void work();

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::deque<std::function<void()>> tasks_;  // an empty function ends the thread
  std::exception_ptr failure_;               // only the worker thread touches it
  std::thread worker_;
};

}  // namespace twinstep::optimized

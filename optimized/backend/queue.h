#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <source_location>

namespace twinstep::optimized {

/// Where in the source a wait stands. A test drops the waits one site at a time.
using WaitSite = std::source_location;

/// The moment when some queued work is done.
class Event {
 public:
  virtual ~Event() = default;
  /// Blocks the calling thread until then. Rethrows what the work threw.
  virtual void synchronize(WaitSite site = WaitSite::current()) = 0;
};
using EventPtr = std::shared_ptr<Event>;

/// Work that runs in order, beside the caller: a CUDA stream, or a thread. No call blocks.
class Queue {
 public:
  virtual ~Queue() = default;
  virtual void copy(const at::Tensor& target, const at::Tensor& source) = 0;
  /// sum += terms, both flat fp32 on the host, whose cores add them.
  virtual void add(const at::Tensor& sum, const at::Tensor& terms) = 0;
  /// Later work on this queue starts only after `event`.
  virtual void wait(const EventPtr& event, WaitSite site = WaitSite::current()) = 0;
  /// Happens when all the work queued so far is done.
  virtual EventPtr record() = 0;
};

/// A queue on the host, which can run any code.
class HostQueue : public Queue {
 public:
  virtual void run(std::function<void()> task) = 0;

  void copy(const at::Tensor& target, const at::Tensor& source) override;
  void add(const at::Tensor& sum, const at::Tensor& terms) override;
  void wait(const EventPtr& event, WaitSite site = WaitSite::current()) override;
};

}  // namespace twinstep::optimized

#pragma once

#include <cstddef>
#include <memory>

namespace twinstep::optimized::emulated {

/// A stack of its own, entered and left by hand. A switch takes a few instructions, where
/// swapcontext makes a system call, and a launch has millions.
class Fiber {
 public:
  /// `body` never returns. Fibers that take turns get different `number`s.
  Fiber(void (*body)(), size_t number);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// Runs it until it yields.
  void resume();
  /// From within the fiber.
  void yield();

 private:
  static void enter(Fiber* fiber);

  void (*body_)();
  size_t size_;
  std::unique_ptr<std::byte[]> stack_;
  void* top_ = nullptr;  // the stack pointer of whichever side is not running

  // For the sanitizers.
  [[maybe_unused]] const void* caller_stack_ = nullptr;
  [[maybe_unused]] size_t caller_size_ = 0;
  [[maybe_unused]] void* identity_ = nullptr;
  [[maybe_unused]] void* caller_identity_ = nullptr;
};

/// For the thread sanitizer, which takes a switch to order nothing: what came before a release of
/// `token` happens before what follows a later acquire of it.
void release(void* token);
void acquire(void* token);

}  // namespace twinstep::optimized::emulated

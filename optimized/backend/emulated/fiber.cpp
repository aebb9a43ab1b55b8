#include "optimized/backend/emulated/fiber.h"

// The build defines these two, and keeps the thread sanitizer's own checks out of the scheduler.
#ifdef TWINSTEP_SANITIZE_ADDRESS
#include <sanitizer/asan_interface.h>
#define IF_ADDRESS(...) __VA_ARGS__
#else
#define IF_ADDRESS(...)
#endif
#ifdef TWINSTEP_SANITIZE_THREAD
#include <sanitizer/tsan_interface.h>
#define IF_THREAD(...) __VA_ARGS__
#else
#define IF_THREAD(...)
#endif

/// Pushes the registers that a call preserves, exchanges the stack pointer with *top, and pops the
/// other side's. `fiber` stays in the register of a first argument, for Fiber::enter.
extern "C" void twinstep_switch_stacks(void* fiber, void** top);
asm(R"(
  .pushsection .text
  .globl twinstep_switch_stacks
  .hidden twinstep_switch_stacks
  .type twinstep_switch_stacks, @function
twinstep_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov (%rsi), %rax; mov %rsp, (%rsi); mov %rax, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace twinstep::optimized::emulated {
namespace {

constexpr size_t kStackBytes = 256 << 10;  // a sanitizer prints its report on it
constexpr size_t kStagger = 320;           // so that the tops fall into different cache sets
constexpr size_t kSavedRegisters = 6;

}  // namespace

Fiber::Fiber(void (*body)(), size_t number)
    : body_(body),
      size_(kStackBytes + number % 64 * kStagger),
      stack_(std::make_unique_for_overwrite<std::byte[]>(size_)) {
  // As if `enter` had been called from nowhere, and were about to be returned to.
  auto* top = reinterpret_cast<void**>(stack_.get() + size_);
  *--top = nullptr;
  *--top = reinterpret_cast<void*>(&enter);
  for (size_t i = 0; i < kSavedRegisters; ++i) *--top = nullptr;
  top_ = static_cast<void*>(top);
  IF_THREAD(identity_ = __tsan_create_fiber(0));
}

Fiber::~Fiber() {
  IF_ADDRESS(ASAN_UNPOISON_MEMORY_REGION(stack_.get(), size_));
  IF_THREAD(__tsan_destroy_fiber(identity_));
}

void Fiber::enter(Fiber* fiber) {
  IF_ADDRESS(__sanitizer_finish_switch_fiber(nullptr, &fiber->caller_stack_, &fiber->caller_size_));
  fiber->body_();
}

void Fiber::resume() {
  IF_ADDRESS(void* frames = nullptr; __sanitizer_start_switch_fiber(&frames, stack_.get(), size_));
  IF_THREAD(caller_identity_ = __tsan_get_current_fiber());
  IF_THREAD(__tsan_switch_to_fiber(identity_, __tsan_switch_to_fiber_no_sync));
  twinstep_switch_stacks(this, &top_);
  IF_ADDRESS(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Fiber::yield() {
  IF_ADDRESS(void* frames = nullptr;
             __sanitizer_start_switch_fiber(&frames, caller_stack_, caller_size_));
  IF_THREAD(__tsan_switch_to_fiber(caller_identity_, __tsan_switch_to_fiber_no_sync));
  twinstep_switch_stacks(this, &top_);
  IF_ADDRESS(__sanitizer_finish_switch_fiber(frames, &caller_stack_, &caller_size_));
}

void release([[maybe_unused]] void* token) { IF_THREAD(__tsan_release(token)); }
void acquire([[maybe_unused]] void* token) { IF_THREAD(__tsan_acquire(token)); }

}  // namespace twinstep::optimized::emulated

#include "optimized/model/workspace.h"

#ifdef TWINSTEP_SANITIZE_ADDRESS
#include <sanitizer/asan_interface.h>
#endif

namespace twinstep::optimized {
namespace {

void mark([[maybe_unused]] const at::Tensor& memory, [[maybe_unused]] int64_t begin,
          [[maybe_unused]] int64_t end, [[maybe_unused]] bool in_use) {
#ifdef TWINSTEP_SANITIZE_ADDRESS
  if (begin == end) return;
  (in_use ? __asan_unpoison_memory_region : __asan_poison_memory_region)(
      static_cast<char*>(memory.data_ptr()) + begin, end - begin);
#endif
}

}  // namespace

void Workspace::reserve(int64_t bytes) {
  if (bytes <= memory_.numel()) return;
  memory_.reset();
  memory_ = backend_.allocate(bytes, at::kByte, Place::device);
  mark(memory_, 0, bytes, /*in_use=*/false);
}

at::Tensor Workspace::take(int64_t rows, int64_t columns, at::ScalarType dtype) {
  const auto bytes = static_cast<int64_t>(rows * columns * c10::elementSize(dtype));
  const int64_t begin = top_;
  // There is always a gap after it, where an overrun shows.
  const int64_t end = begin + (bytes / kAlignment + 1) * kAlignment;
  TORCH_CHECK(end <= memory_.numel(), "Workspace::take: more is in use than was reserved");
  top_ = end;
  mark(memory_, begin, begin + bytes, /*in_use=*/true);
  return memory_.narrow(0, begin, bytes).view(dtype).view({rows, columns});
}

void Workspace::free_from(int64_t byte) {
  mark(memory_, byte, top_, /*in_use=*/false);
  top_ = byte;
}

}  // namespace twinstep::optimized

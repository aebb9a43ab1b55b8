#include "optimized/model/workspace.h"

namespace twinstep::optimized {

void Workspace::reserve(int64_t bytes) {
  if (bytes <= memory_.numel()) return;
  memory_.reset();
  memory_ = backend_.allocate(bytes, at::kByte, Place::device);
}

at::Tensor Workspace::take(int64_t rows, int64_t columns, at::ScalarType dtype) {
  const auto bytes = static_cast<int64_t>(rows * columns * c10::elementSize(dtype));
  const int64_t begin = top_;
  top_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  TORCH_CHECK(top_ <= memory_.numel(), "Workspace::take: more is in use than was reserved");
  return memory_.narrow(0, begin, bytes).view(dtype).view({rows, columns});
}

}  // namespace twinstep::optimized

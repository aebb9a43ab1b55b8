#include "optimized/model/workspace.h"

namespace twinstep::optimized {
namespace {

constexpr int64_t kAlignment = 256;

}  // namespace

at::Tensor Workspace::take(int64_t rows, int64_t columns, at::ScalarType dtype) {
  if (top_ == 0 && peak_ > memory_.numel()) {
    memory_.reset();
    memory_ = backend_.allocate(peak_ + peak_ / 8, at::kByte, Place::device);
  }
  const auto bytes = static_cast<int64_t>(rows * columns * c10::elementSize(dtype));
  const int64_t begin = top_;
  top_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  peak_ = std::max(peak_, top_);
  // What does not fit gets memory of its own; the stack grows the next time that it is empty.
  const at::Tensor flat = bytes > 0 && top_ <= memory_.numel()
                              ? memory_.narrow(0, begin, bytes).view(dtype)
                              : backend_.allocate(rows * columns, dtype, Place::device);
  return flat.view({rows, columns});
}

}  // namespace twinstep::optimized

#pragma once

// Lets the judge hold more tensors than fit in memory. Those that it keeps lie in temporary files,
// and only the ones at work are resident.

#include "harness/io/files.h"
#include "harness/io/tensor_map.h"

namespace twinstep {

/// While one exists, the process's large host tensors take at most `budget` bytes of memory, and
/// the pages of those in files about a third of that.
class Paging {
 public:
  static constexpr int64_t kUsualBudget = int64_t{3} << 30;

  explicit Paging(int64_t budget = kUsualBudget);
  Paging(const Paging&) = delete;
  Paging& operator=(const Paging&) = delete;
  ~Paging();

 private:
  int64_t earlier_budget_;
};

/// For a tensor that outlasts the work at hand. Under Paging, a large one is put into a file long
/// before the budget is spent, which leaves the memory to that work.
at::Tensor lasting_empty(at::IntArrayRef shape, at::ScalarType dtype);
/// Such a copy on the host.
at::Tensor lasting_copy(const at::Tensor& tensor, at::ScalarType dtype);

/// A read-only view of the tensor at `offset` of a file. Undefined where it is better read: without
/// Paging, or if the file or the tensor is small.
at::Tensor map_if_large(const Path& file, uint64_t offset, at::IntArrayRef shape,
                        at::ScalarType dtype);

}  // namespace twinstep

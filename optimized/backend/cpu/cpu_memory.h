#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <mutex>

namespace twinstep::optimized {

/// A flat buffer, not initialised, with a tag that every view of it shares.
at::Tensor allocate_tagged(int64_t size, at::ScalarType dtype, bool device);
bool is_tagged_device(const at::Tensor& tensor);

/// Lends device-tagged buffers, and keeps those that come back for the next request of their size,
/// as CUDA's caching allocator does. Fresh pages cost the kernel a pass over memory to clear.
class BufferCache : public std::enable_shared_from_this<BufferCache> {
 public:
  /// Any thread may drop the buffer, also after the cache's owner is gone.
  at::Tensor borrow(int64_t size, at::ScalarType dtype);

 private:
  std::mutex mutex_;
  std::multimap<size_t, at::Tensor> idle_;  // by bytes
};

}  // namespace twinstep::optimized

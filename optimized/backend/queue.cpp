#include "optimized/backend/queue.h"

#include <cstring>

namespace twinstep::optimized {

void HostQueue::copy(const at::Tensor& target, const at::Tensor& source) {
  TORCH_CHECK(target.nbytes() == source.nbytes() && target.dtype() == source.dtype() &&
                  target.is_contiguous() && source.is_contiguous(),
              "Queue::copy: the tensors must be contiguous and alike");
  // Not copy_(), which would start a second team of threads beside the one that computes.
  run([target, source] {
    std::memcpy(target.data_ptr(), source.const_data_ptr(), source.nbytes());
  });
}

void HostQueue::wait(const EventPtr& event, WaitSite site) {
  run([event, site] { event->synchronize(site); });
}

}  // namespace twinstep::optimized

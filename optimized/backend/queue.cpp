#include "optimized/backend/queue.h"

#include "optimized/backend/host_sum.h"
#include "optimized/backend/span.h"

#include <cstring>

namespace twinstep::optimized {

void HostQueue::copy(const at::Tensor& target, const at::Tensor& source) {
  TORCH_CHECK(target.nbytes() == source.nbytes() && target.dtype() == source.dtype() &&
                  target.is_contiguous() && source.is_contiguous(),
              "Queue::copy: the tensors must be contiguous and alike");
  // Not copy_(), which would start a second team of threads beside the one that computes.
  run([target, source] {
    const Span span("copy");
    std::memcpy(target.data_ptr(), source.const_data_ptr(), source.nbytes());
  });
}

void HostQueue::add(const at::Tensor& sum, const at::Tensor& terms) {
  run([sum, terms] {
    const Span span("add gradients");
    add_on_this_thread(sum, terms);
  });
}

void HostQueue::wait(const EventPtr& event, WaitSite site) {
  run([event, site] { event->synchronize(site); });
}

}  // namespace twinstep::optimized

#include "optimized/backend/cuda/cuda.h"

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <cstdlib>

namespace twinstep::optimized {

c10::intrusive_ptr<c10d::Backend> connect_nccl(const Rendezvous& rendezvous) {
  // NCCL takes its interface from the environment alone.
  if (rendezvous.loopback) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = rendezvous.timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(rendezvous.store, rendezvous.rank,
                                                     rendezvous.size, options);
}

}  // namespace twinstep::optimized

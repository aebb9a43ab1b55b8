#include "optimized/collectives/c10d_group.h"

// Later PyTorch releases ship only a new implementation, with the same interface.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

#include <c10/cuda/CUDAFunctions.h>

#include <cstdlib>

namespace twinstep::optimized {

c10::intrusive_ptr<c10d::Backend> connect_nccl(const Rendezvous& rendezvous) {
  // NCCL takes its interface from the environment alone.
  if (rendezvous.loopback) setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  auto options = NcclGroup::Options::create();
  options->timeout = rendezvous.timeout;
  auto group =
      c10::make_intrusive<NcclGroup>(rendezvous.store, rendezvous.rank, rendezvous.size, options);
  // The new implementation connects when it is bound to a device.
  group->setBoundDeviceId(at::Device(at::kCUDA, c10::cuda::current_device()));
  return group;
}

}  // namespace twinstep::optimized

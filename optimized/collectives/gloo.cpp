// LibTorch has Gloo built in but does not ship its headers. This is the only file that needs them,
// and it compiles against the declarations in gloo_declarations.h. A test checks that it uses no
// symbol of Gloo's, so those declarations cannot disagree with the real ones in any way that runs.

#include "optimized/collectives/c10d_group.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <cstdlib>

namespace twinstep::optimized {

c10::intrusive_ptr<c10d::Backend> connect_gloo(const Rendezvous& rendezvous) {
  using Gloo = c10d::ProcessGroupGloo;
  auto options = Gloo::Options::create(rendezvous.timeout);
  if (rendezvous.loopback) {
    options->devices = {Gloo::createDeviceForHostname("127.0.0.1")};
  } else if (const char* interface = std::getenv("GLOO_SOCKET_IFNAME")) {
    options->devices = {Gloo::createDeviceForInterface(interface)};
  } else {
    options->devices = {Gloo::createDefaultDevice()};
  }
  return c10::make_intrusive<Gloo>(rendezvous.store, rendezvous.rank, rendezvous.size, options);
}

}  // namespace twinstep::optimized

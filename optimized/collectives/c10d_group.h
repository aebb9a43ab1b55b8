#pragma once

#include "optimized/collectives/group.h"

#include <c10/util/intrusive_ptr.h>

#include <chrono>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace twinstep::optimized {

/// How a rank finds the others.
struct Rendezvous {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int size = 1;
  bool loopback = true;  // else Gloo's default: GLOO_SOCKET_IFNAME, or the host name's address
  std::chrono::milliseconds timeout = std::chrono::minutes(30);  // of a collective
};

/// A Group over a connected c10d process group.
std::unique_ptr<Group> make_c10d_group(Backend& backend, c10::intrusive_ptr<c10d::Backend> peers);

/// Both block until all ranks are there. NCCL binds to the current GPU.
c10::intrusive_ptr<c10d::Backend> connect_gloo(const Rendezvous& rendezvous);
c10::intrusive_ptr<c10d::Backend> connect_nccl(const Rendezvous& rendezvous);

}  // namespace twinstep::optimized

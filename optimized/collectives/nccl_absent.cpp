#include "harness/io/errors.h"
#include "optimized/collectives/c10d_group.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace twinstep::optimized {

c10::intrusive_ptr<c10d::Backend> connect_nccl(const Rendezvous&) {
  throw RunError("this build has no NCCL (see docs/reference/trainer.md)");
}

}  // namespace twinstep::optimized

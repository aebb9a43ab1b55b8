#include "harness/io/errors.h"
#include "optimized/backend/cuda/cuda.h"

namespace twinstep::optimized {
namespace {

constexpr const char* kReason = "this build has no CUDA back end (see docs/reference/trainer.md)";

}  // namespace

CudaDevices find_cuda_devices() { return {.why_none = kReason}; }

std::unique_ptr<Backend> make_cuda_backend(int, const TrainingSpec&) {
  throw RunError("{}", kReason);
}

}  // namespace twinstep::optimized

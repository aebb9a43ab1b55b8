#include "optimized/backend/cpu/matmul.h"

namespace twinstep::optimized {

bool has_onednn() { return false; }

void onednn_matmul(const at::Tensor&, const at::Tensor&, const at::Tensor&, bool) {
  TORCH_CHECK(false, "onednn_matmul: this build has no oneDNN");
}

}  // namespace twinstep::optimized

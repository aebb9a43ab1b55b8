#pragma once

#include "optimized/backend/gpu/device.h"
#include "optimized/backend/torch_kernels.h"

namespace twinstep::optimized::gpu {

/// `fused_kernels = false` on a GPU: cuBLAS, and ATen calls.
class LibraryKernels : public TorchKernels {
 public:
  LibraryKernels(Device& device, bool deterministic)
      : device_(device), deterministic_(deterministic) {}

  void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
              bool accumulate) final;
  HeadViews attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv) final;
  std::string matmul_library(at::ScalarType) const final { return device_.blas_name(); }

 protected:
  Device& device() const { return device_; }
  static FlashCall flash_call(const Attention& attention, const PathGroup& group, HeadViews qkv);
  virtual HeadViews attention_gradients(const Attention& attention, const at::Tensor& d_output,
                                        const at::Tensor& d_qkv);

 private:
  at::Tensor fused_attention(const Attention& spec, const at::Tensor& q, const at::Tensor& k,
                             const at::Tensor& v) final;

  Device& device_;
  bool deterministic_;
};

}  // namespace twinstep::optimized::gpu

#include "optimized/backend/gpu/library_kernels.h"

namespace twinstep::optimized::gpu {

// cuBLAS's fastest kernels also need the size along which a matrix is contiguous to be a multiple
// of 8. Where only that is amiss, as with a vocabulary of 50,257, the rest is a product of its own.
void LibraryKernels::matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
                            bool accumulate) {
  if (a_w.numel() == 0 || b_w.numel() == 0) {
    if (!accumulate) out.zero_();
    return;
  }
  const BlasCall call = blas_call_for(out, a_w, b_w, accumulate);
  const bool aligned = call.a.is_aligned() && call.b.is_aligned() && call.c.is_aligned();
  const auto is_ragged = [&](int size) { return aligned && size > 8 && size % 8 != 0; };
  const auto cut = [](const at::Tensor& x, int dimension) {
    const int64_t size = x.size(dimension);
    return x.split_with_sizes({size / 8 * 8, size % 8}, dimension);
  };
  if (is_ragged(call.m)) {
    for (const int i : {0, 1}) matmul(cut(out, 1)[i], a_w, cut(b_w, 1)[i], accumulate);
  } else if (is_ragged(call.n) && call.b.transposed) {
    for (const int i : {0, 1}) matmul(cut(out, 0)[i], cut(a_w, 0)[i], b_w, accumulate);
  } else if (is_ragged(call.k) && (call.a.transposed || !call.b.transposed)) {
    for (const int i : {0, 1}) matmul(out, cut(a_w, 1)[i], cut(b_w, 0)[i], accumulate || i > 0);
  } else {
    device_.gemm(call);
    tally(FlopCount(out.numel()) * call.k);
  }
}

FlashCall LibraryKernels::flash_call(const Attention& attention, HeadViews qkv) {
  const std::span<const int64_t> bounds = attention.bounds;
  int64_t longest = 0;
  for (size_t i = 1; i < bounds.size(); ++i) longest = std::max(longest, bounds[i] - bounds[i - 1]);
  return {.qkv = std::move(qkv),
          .bounds = attention.device_bounds,
          .longest = longest,
          .scale = attention.scale,
          .earlier_keys = attention.window < longest ? attention.window - 1 : -1};
}

at::Tensor LibraryKernels::fused_attention(const Attention& spec, const at::Tensor& q,
                                           const at::Tensor& k, const at::Tensor& v) {
  FlashCall call = flash_call(spec, {q, k, v});
  // Autograd saves them, and would take any write to the workspace for one to them.
  call.bounds = call.bounds.clone();
  const bool fits = call.bounds.numel() <= kMostDocumentsAtOnce;
  const at::Tensor packed = fits ? device_.packed_attention(call) : at::Tensor();
  return packed.defined() ? packed : TorchKernels::fused_attention(spec, q, k, v);
}

// The one operation whose fastest kernels add by atomics, in any order.
HeadViews LibraryKernels::attend_backward(const Attention& attention, const at::Tensor& d_output,
                                          const at::Tensor& d_qkv) {
  if (!deterministic_) return attention_gradients(attention, d_output, d_qkv);
  HeadViews gradients;
  device_.deterministically([&] { gradients = attention_gradients(attention, d_output, d_qkv); });
  return gradients;
}

HeadViews LibraryKernels::attention_gradients(const Attention& attention,
                                              const at::Tensor& d_output, const at::Tensor& d_qkv) {
  return TorchKernels::attend_backward(attention, d_output, d_qkv);
}

}  // namespace twinstep::optimized::gpu

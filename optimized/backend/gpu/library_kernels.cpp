#include "optimized/backend/gpu/library_kernels.h"

#include <ATen/ops/cat.h>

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

FlashCall LibraryKernels::flash_call(const Attention& attention, const PathGroup& group,
                                     HeadViews qkv) {
  return {.qkv = std::move(qkv),
          .query_bounds = group.query_bounds,
          .key_bounds = group.key_bounds,
          .most_queries = group.most_queries,
          .most_keys = group.most_keys,
          .scale = attention.scale,
          .earlier_keys = attention.window < group.most_keys ? attention.window - 1 : -1};
}

at::Tensor LibraryKernels::fused_attention(const Attention& spec, const at::Tensor& q,
                                           const at::Tensor& k, const at::Tensor& v) {
  if (std::ssize(spec.branches) >= kMostDocumentsAtOnce)
    return TorchKernels::fused_attention(spec, q, k, v);
  // Autograd saves the indices, and would take any write to the workspace for one to them. It sums
  // the gradient of a shared key in the dtype that the key was gathered in.
  const bool shares = spec.groups.front().key_rows.defined();
  const std::array all{shares ? k.to(at::kFloat) : k, shares ? v.to(at::kFloat) : v};
  std::vector<at::Tensor> outputs;
  for (const PathGroup& group : spec.groups) {
    const auto paths = [&](const at::Tensor& x) {
      return shares ? x.index_select(0, group.key_rows.clone()).to(q.dtype()) : x;
    };
    FlashCall call = flash_call(
        spec, group, {q.narrow(0, group.first_row, group.rows), paths(all[0]), paths(all[1])});
    call.query_bounds = call.query_bounds.clone();
    call.key_bounds = call.key_bounds.clone();
    if (!outputs.emplace_back(device_.packed_attention(call)).defined())
      return TorchKernels::fused_attention(spec, q, k, v);
  }
  return outputs.size() == 1 ? outputs[0] : at::cat(outputs);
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

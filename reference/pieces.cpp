#include "reference/pieces.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>

namespace twinstep::reference {
namespace {

// The queries from `first` on, and what they can see.
Qkv piece_of(const Qkv& all, int64_t first, int64_t count, int64_t window) {
  const int64_t seen = std::max<int64_t>(first + 1 - window, 0);
  return {all[0].slice(1, first, first + count), all[1].slice(1, seen, first + count),
          all[2].slice(1, seen, first + count)};
}

}  // namespace

// Zeros that depend on the operands are added to the result, which ties it into the graph. A hook
// on the result computes the operands' gradients, and hooks on the zeros hand them on.
at::Tensor by_pieces(const Qkv& qkv, int64_t at_once, int64_t window,
                     std::function<at::Tensor(const Qkv&)> attend) {
  const Qkv inputs{qkv[0].detach(), qkv[1].detach(), qkv[2].detach()};
  const int64_t n = inputs[0].size(1);
  at::Tensor mixed = at::empty_like(inputs[0]);
  for (int64_t first = 0; first < n; first += at_once) {
    const at::NoGradGuard no_graph;
    mixed.slice(1, first, first + at_once).copy_(attend(piece_of(inputs, first, at_once, window)));
  }
  if (!at::GradMode::is_enabled()) return mixed;

  at::Tensor result = mixed;
  const auto gradients = std::make_shared<Qkv>();
  for (size_t i = 0; i < qkv.size(); ++i) {
    const at::Tensor zeros = qkv[i] - inputs[i];
    zeros.register_hook([gradients, i](const at::Tensor& like) {
      return std::exchange((*gradients)[i], {}).to(like.dtype());
    });
    result = result + zeros;
  }
  result.register_hook([=, attend = std::move(attend)](const at::Tensor& d_mixed) {
    const at::AutoGradMode with_graph(true);
    for (size_t i = 0; i < inputs.size(); ++i)
      (*gradients)[i] =
          at::zeros_like(inputs[i], at::promoteTypes(mixed.scalar_type(), at::kFloat));
    for (int64_t first = 0; first < n; first += at_once) {
      Qkv leaves = piece_of(inputs, first, at_once, window);
      for (at::Tensor& each : leaves) each = each.detach().requires_grad_();
      attend(leaves).backward(d_mixed.slice(1, first, first + at_once));
      const Qkv sums = piece_of(*gradients, first, at_once, window);
      for (size_t i = 0; i < sums.size(); ++i) sums[i].add_(leaves[i].grad());
    }
  });
  return result;
}

}  // namespace twinstep::reference

#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace twinstep {

/// What `module.named_parameters().pairs()` returns.
using NamedParameters = std::vector<std::pair<std::string, at::Tensor>>;

// Without an initializer, a member that a caller leaves out would draw a warning from -Wextra.
// NOLINTBEGIN(readability-redundant-member-init)

/// The keys of a scenario's [optimizer] and [zero], with their defaults.
struct ZeroLambOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0;
  std::vector<std::string> no_decay = {};  ///< globs on whole parameter names
  std::optional<double> clip_norm = {};
  std::string variant = "optax";  ///< or apex, colossalai, deepspeed
  /// 1 shards master weights and moments, and 2 the summed gradient too. Stage 3 is not offered,
  /// since there the model itself must ask for each layer's weights.
  int stage = 0;
  bool offload = false;  ///< master weights, moments and the step are on the host
};

/// The processes that train together. They connect by Gloo, or by NCCL for parameters on GPUs.
struct Peers {
  c10::intrusive_ptr<c10d::Store> store = {};  ///< where they meet; one rank alone needs none
  int rank = 0;
  int ranks = 1;
  bool one_machine = true;  ///< then Gloo listens on loopback only
};

// NOLINTEND(readability-redundant-member-init)

/// All that a ZeroLamb needs to go on: whole fp32 tensors by name, for any ranks and stage.
struct ZeroLambState {
  std::map<std::string, at::Tensor> weights;
  std::map<std::string, at::Tensor> m;
  std::map<std::string, at::Tensor> v;
  int64_t updates = 0;
};

/// LAMB with fp32 master weights, sharded over ranks, with the trust ratios of whole tensors.
/// Every call is collective: all ranks make it, in the same order.
class ZeroLamb {
 public:
  /// The parameters that require a gradient must be all fp32 or all bf16, on one device, and equal
  /// on every rank. Their data moves into the optimizer's buffers, so the module must not be moved
  /// or loaded afterwards: `resume` restores the weights too. Throws std::invalid_argument.
  ZeroLamb(const NamedParameters& parameters, const ZeroLambOptions& options,
           const Peers& peers = {}, const ZeroLambState* resume = nullptr);
  ZeroLamb(const ZeroLamb&) = delete;
  ZeroLamb& operator=(const ZeroLamb&) = delete;
  ~ZeroLamb();

  /// Updates the parameters from what an Accumulator has summed, at `lr` or else the options'.
  /// Returns the gradient's norm before clipping. Returns nothing, and moves nothing, if the step
  /// has no target or its gradient is not finite.
  std::optional<double> step(std::optional<double> lr = {});

  /// A copy, on the CPU.
  ZeroLambState state();

 private:
  friend class Accumulator;
  struct Shards;
  std::unique_ptr<Shards> shards_;
};

}  // namespace twinstep

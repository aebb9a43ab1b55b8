#include "optimized/backend/cpu/cpu_backend.h"
#include "optimized/backend/cuda/cuda.h"
#include "optimized/collectives/c10d_group.h"
#include "optimized/public/require.h"
#include "optimized/public/shards.h"
#include "optimized/zero/resident_optimizer.h"

#include <ATen/core/grad_mode.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <set>

namespace twinstep {
namespace {

constexpr int64_t kBucketElements = 4 << 20;

OptimizerSpec spec_of(const ZeroLambOptions& options) {
  constexpr auto kVariants = names_of(LambVariant{});
  const auto variant = std::ranges::find(kVariants, options.variant) - kVariants.begin();
  require(variant < std::ssize(kVariants), "ZeroLamb: the variant {} is none of {}",
          options.variant, fmt::join(kVariants, ", "));
  require(0 <= options.stage && options.stage <= 2, "ZeroLamb: stage must be 0, 1 or 2");
  require(0 <= options.beta1 && options.beta1 < 1 && 0 <= options.beta2 && options.beta2 < 1,
          "ZeroLamb: beta1 and beta2 must be at least 0 and below 1");
  require(options.eps > 0 && options.weight_decay >= 0 && options.clip_norm.value_or(1) > 0,
          "ZeroLamb: eps and clip_norm must be positive, and weight_decay not negative");
  return {.variant = static_cast<LambVariant>(variant),
          .lr = options.lr,
          .beta1 = options.beta1,
          .beta2 = options.beta2,
          .eps = options.eps,
          .weight_decay = options.weight_decay,
          .no_decay = options.no_decay,
          .clip_norm = options.clip_norm};
}

// A tied tensor once, under its first name.
NamedParameters trained_among(const NamedParameters& parameters) {
  NamedParameters trained;
  std::set<const void*> tensors;
  std::set<std::string> names;
  for (const auto& [name, tensor] : parameters) {
    if (!tensor.defined() || !tensor.requires_grad() || tensor.numel() == 0) continue;
    if (!tensors.insert(tensor.unsafeGetTensorImpl()).second) continue;
    trained.emplace_back(name, tensor);
    const auto& [first_name, first] = trained.front();
    require(names.insert(name).second, "ZeroLamb: two parameters are named {}", name);
    require(tensor.dtype() == at::kFloat || tensor.dtype() == at::kBFloat16,
            "ZeroLamb: {} is neither fp32 nor bf16", name);
    require(tensor.dtype() == first.dtype() && tensor.device() == first.device(),
            "ZeroLamb: {} and {} differ in dtype or device", first_name, name);
  }
  require(!trained.empty(), "ZeroLamb: no parameter requires a gradient");
  return trained;
}

std::vector<std::vector<Parameter>> buckets_of(const NamedParameters& trained) {
  std::vector<std::vector<Parameter>> buckets;
  int64_t filled = kBucketElements;
  for (const auto& [name, tensor] : trained) {
    if (filled >= kBucketElements) {
      buckets.emplace_back();
      filled = 0;
    }
    buckets.back().push_back({name, tensor.sizes().vec(), ParameterRole::matrix});
    filled += tensor.numel();
  }
  return buckets;
}

std::unique_ptr<optimized::Group> join(const Peers& peers, optimized::Backend& backend, bool gpu) {
  require(0 <= peers.rank && peers.rank < peers.ranks, "ZeroLamb: there is no rank {} among {}",
          peers.rank, peers.ranks);
  if (peers.ranks == 1) return std::make_unique<optimized::SoloGroup>(backend);
  require(peers.store.defined(), "ZeroLamb: several ranks need a store to meet at");
  // Each optimizer meets under keys of its own. Every rank counts its own, so they agree.
  const int64_t number = peers.store->add(fmt::format("twinstep/optimizers of {}", peers.rank), 1);
  const auto store =
      c10::make_intrusive<c10d::PrefixStore>(fmt::format("twinstep/{}", number), peers.store);
  const optimized::Rendezvous rendezvous{store, peers.rank, peers.ranks, peers.one_machine};
  return make_c10d_group(backend, gpu ? connect_nccl(rendezvous) : connect_gloo(rendezvous));
}

WeightSource source_of(const TensorMap& tensors) {
  return [&tensors](const Parameter& parameter) { return tensors.at(parameter.name); };
}

void require_fit(const ZeroLambState& state, const NamedParameters& trained) {
  for (const auto& [name, tensor] : trained) {
    for (const TensorMap* part : {&state.weights, &state.m, &state.v}) {
      require(part->contains(name) && part->at(name).sizes() == tensor.sizes(),
              "ZeroLamb: the state to resume has no {} of this model's shape", name);
    }
  }
}

}  // namespace

ZeroLamb::ZeroLamb(const NamedParameters& parameters, const ZeroLambOptions& options,
                   const Peers& peers, const ZeroLambState* resume)
    : shards_(new Shards{.spec = spec_of(options)}) {
  const at::NoGradGuard no_grad;
  const NamedParameters trained = trained_among(parameters);
  const TensorMap by_name(trained.begin(), trained.end());
  optimized::StateSource source{source_of(by_name)};
  Shards& own = *shards_;
  if (resume != nullptr) {
    require_fit(*resume, trained);
    source = {source_of(resume->weights), [resume](const std::string& slot, const Parameter& each) {
                return (slot == "m" ? resume->m : resume->v).at(each.name);
              }};
    own.updates = resume->updates;
  }

  const at::Tensor& first = trained.front().second;
  own.backend = first.is_cuda() ? optimized::make_cuda_backend(first.device().index())
                                : std::make_unique<optimized::CpuBackend>();
  own.group = join(peers, *own.backend, first.is_cuda());
  // The user's model reads its weights without asking, so no update may be under way meanwhile.
  own.partition = std::make_unique<optimized::Partition>(buckets_of(trained),
                                                         ZeroSpec{.ranks = peers.ranks,
                                                                  .stage = options.stage,
                                                                  .offload = options.offload,
                                                                  .overlap = false},
                                                         precision_of(first.scalar_type()),
                                                         *own.backend, *own.group);
  own.optimizer = make_optimizer(*own.partition, own.spec, source);

  // From here on the model reads the working weights where the optimizer's kernel writes them.
  for (size_t bucket = 0; bucket < own.partition->plan.buckets(); ++bucket) {
    const at::Tensor working = own.optimizer->weights().acquire(bucket);
    int64_t offset = 0;
    for (const Parameter& parameter : own.partition->plan.parameters(bucket)) {
      own.parameters.push_back(by_name.at(parameter.name));
      own.parameters.back().set_data(
          working.narrow(0, offset, parameter.size()).view(parameter.shape));
      offset += parameter.size();
    }
  }
}

ZeroLamb::~ZeroLamb() = default;

std::optional<double> ZeroLamb::step(std::optional<double> lr) {
  Shards& own = *shards_;
  const double rate = lr.value_or(own.spec.lr);
  require(rate >= 0 && std::isfinite(rate), "ZeroLamb: lr must be finite and not negative");
  const std::optional<double> targets = std::exchange(own.summed_targets, {});
  if (!targets) throw std::logic_error("ZeroLamb: a step needs an Accumulator::run before it");
  if (*targets == 0) return std::nullopt;
  const double norm = own.optimizer->gradient_norm() / *targets;
  if (!std::isfinite(norm)) return std::nullopt;
  own.optimizer->step({own.spec, ++own.updates, rate, 1 / *targets, norm});
  return norm;
}

ZeroLambState ZeroLamb::state() {
  optimized::ZeroOptimizer& optimizer = *shards_->optimizer;
  OptimizerState state;
  for (size_t bucket = 0; bucket < shards_->partition->plan.buckets(); ++bucket) {
    state.merge({optimizer.gather(optimized::ZeroOptimizer::Part::weights, bucket),
                 optimizer.gather_slots(bucket)});
  }
  return {state.weights, state.slot("m"), state.slot("v"), shards_->updates};
}

}  // namespace twinstep

#include "harness/judge/stages/sharding.h"

#include "harness/judge/noise/allowance.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/bincount.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

namespace twinstep {
namespace {

class Replicas {
 public:
  Replicas(const StepRecord& record, Precision precision)
      : differences_(record.observed.layout.replicas),
        roundoff_(chain_roundoff(dtype_of(precision))),
        floor_(chain_roundoff(at::kFloat) * reference::global_norm(record.gradient)) {}

  /// Those of that kind which rounding does not explain.
  Comparisons failures(const std::string& kind, Stage stage) const {
    Comparisons found;
    for (const ReplicaDifference& each : differences_) {
      if (each.kind != kind || each.distance <= allowance(each)) continue;
      found.push_back({.stage = stage,
                       .tensor = each.tensor,
                       .quantity = fmt::format("ranks {} and {}", each.ranks[0], each.ranks[1]),
                       .error = each.distance,
                       .allowed = allowance(each)});
    }
    return found;
  }

  /// On a GPU, sums in no fixed order can make two right gradients differ, and the weights follow.
  bool drift() const {
    return std::ranges::count(differences_, "applied_grad", &ReplicaDifference::kind) > 0 &&
           failures("applied_grad", Stage::gradient).empty();
  }

 private:
  double allowance(const ReplicaDifference& each) const {
    if (!each.kind.ends_with("grad")) return chain_roundoff(at::kFloat) * each.size;
    return kNoiseMultiple * roundoff_ * each.size + floor_;
  }

  const std::vector<ReplicaDifference>& differences_;
  double roundoff_;
  double floor_;
};

Comparisons with_hint(Comparisons failures, const char* cause) {
  std::set<std::string> tensors;
  for (const Comparison& each : failures) tensors.insert(each.tensor);
  const std::string more = tensors.size() > 1 ? fmt::format(", in {} tensors", tensors.size()) : "";
  add_hint(failures, cause + more, Cause::replicas_differ);
  return failures;
}

// <a, b> over the elements that each rank holds.
std::vector<double> products_by_rank(const at::Tensor& a, const at::Tensor& b,
                                     const at::Tensor& shards) {
  const at::Tensor sums = at::bincount(shards.flatten().to(at::kLong).clamp(0, INT16_MAX),
                                       (a.to(at::kDouble) * b.to(at::kDouble)).flatten());
  return {sums.data_ptr<double>(), sums.data_ptr<double>() + sums.numel()};
}

std::vector<double> products_by_rank(const TensorMap& a, const TensorMap& b,
                                     const TensorMap& shards) {
  std::vector<double> totals;
  for (const auto& [name, ranks] : shards) {
    const std::vector<double> own = products_by_rank(a.at(name), b.at(name), ranks);
    totals.resize(std::max(totals.size(), own.size()));
    for (size_t rank = 0; rank < own.size(); ++rank) totals[rank] += own[rank];
  }
  return totals;
}

bool has_all_shards(const StepRecord& record) {
  const TensorMap& shards = record.observed.layout.shards;
  return std::ranges::equal(shards | std::views::keys, record.gradient | std::views::keys);
}

}  // namespace

Comparisons compare_replicas(const StepRecord& record, Stage stage, Precision precision) {
  if (record.observed.layout.ways.empty() && record.observed.layout.replicas.empty()) return {};
  const Replicas replicas(record, precision);
  if (stage == Stage::start) {
    if (replicas.drift() && record.summary.step > 1) return {};
    return with_hint(replicas.failures("weights", stage),
                     "replicas of the weights differ, as when each rank initialises its own");
  }
  if (stage == Stage::state) {
    if (replicas.drift()) return {};
    Comparisons failures = replicas.failures("updated", stage);
    return with_hint(failures.empty() ? replicas.failures("working", stage) : failures,
                     "replicas got the same gradient, and differ after the update");
  }
  // A gradient may differ for a while, until the script itself reduces it.
  Comparisons applied = replicas.failures("applied_grad", stage);
  const char* earliest = record.observed.raw_gradient.empty() ? "grad" : "raw_grad";
  Comparisons early = replicas.failures(earliest, stage);
  std::erase_if(early, [&](const Comparison& each) {
    return std::ranges::count(applied, each.tensor, &Comparison::tensor) == 0;
  });
  if (stage == Stage::gradient) {
    return with_hint(std::move(early),
                     "the gradient was not reduced: ranks that hold the same weights step with "
                     "different gradients");
  }
  return with_hint(std::move(applied),
                   "the ranks agree on the gradient, and then change it differently, as when each "
                   "clips by the norm of its own shard");
}

std::optional<Comparison> find_clipping_by_shard(const StepRecord& record, bool clips) {
  const TensorMap& before = record.observed.raw_gradient;
  const TensorMap& shards = record.observed.layout.shards;
  if (before.size() != shards.size() || shards.empty() || !has_all_shards(record))
    return std::nullopt;
  const std::vector<double> squares = products_by_rank(before, before, shards);
  const std::vector<double> products = products_by_rank(before, record.gradient, shards);
  const std::vector<double> new_squares =
      products_by_rank(record.gradient, record.gradient, shards);
  const double doubt = kNoiseMultiple * chain_roundoff(before.begin()->second.scalar_type());

  std::vector<double> factors;
  std::vector<std::string> told;
  for (size_t rank = 0; rank < squares.size(); ++rank) {
    if (squares[rank] == 0) continue;
    const double factor = products[rank] / squares[rank];
    // What one factor leaves unexplained, squared.
    if (new_squares[rank] - factor * products[rank] > doubt * doubt * new_squares[rank])
      return std::nullopt;
    factors.push_back(factor);
    if (told.size() < 4) told.push_back(fmt::format("{:.4g} on rank {}", factor, rank));
  }
  if (factors.empty()) return std::nullopt;
  const auto [least, most] = std::ranges::minmax(factors);
  // Where ranks hold whole tensors, as stages do, a factor for each may be meant.
  const bool cuts_a_tensor = std::ranges::any_of(
      shards, [](const auto& each) { return !each.second.min().equal(each.second.max()); });
  if (most - least <= doubt * most || (!cuts_a_tensor && !clips)) return std::nullopt;
  return Comparison{
      .stage = Stage::grad_norm,
      .quantity = "clipping factors",
      .error = most - least,
      .allowed = doubt * most,
      .hint = fmt::format("each rank scales its shard of the gradient by another "
                          "factor ({}), as when it clips by the norm of its own shard",
                          fmt::join(told, ", "))};
}

std::string sharded_norm_hint(const StepRecord& record, double norm, double allowed) {
  const Layout& layout = record.observed.layout;
  const auto fits = [&](double squares) { return std::abs(std::sqrt(squares) - norm) <= allowed; };
  if (!layout.shards.empty() && has_all_shards(record)) {
    const auto squares = products_by_rank(record.gradient, record.gradient, layout.shards);
    if (!squares.empty() && fits(squares[0])) return "that is the norm of rank 0's shard alone";
  }
  const auto copies_of = [&](const std::string& name) {
    return static_cast<double>(layout.copies.contains(name) ? layout.copies.at(name) : 1);
  };
  double fewest = INFINITY;
  for (const auto& [name, tensor] : record.gradient) fewest = std::min(fewest, copies_of(name));
  double with_copies = 0;
  double sharded_alone = 0;
  for (const auto& [name, tensor] : record.gradient) {
    const double squares = inner_product(tensor, tensor);
    with_copies += copies_of(name) * squares;
    sharded_alone += copies_of(name) == fewest ? squares : 0;
  }
  if (fits(with_copies) || fits(with_copies / fewest))
    return "it counts each replicated tensor once for every rank that holds it";
  if (fits(sharded_alone)) return "it leaves out the replicated tensors";
  return "";
}

}  // namespace twinstep

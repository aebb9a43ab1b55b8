#include "harness/judge/hints/update_hints.h"

#include "harness/judge/noise/allowance.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/nan_to_num.h>
#include <fmt/ranges.h>

#include <ranges>
#include <set>

namespace twinstep {
namespace {

constexpr size_t kMostPieces = 16;
constexpr int64_t kElementsPerPiece = 16;  // on average; with fewer, anything could be fitted
constexpr double kSameFactor = 1e-3;

// In allowances. An update that misses by less may fit a neighbouring count by chance.
constexpr double kClearMiss = 10;

/// Another optimizer that the subject may really have run.
struct Rival {
  std::string name;
  UpdateCheck check;
  std::optional<Cause> cause;  // if it is the same algorithm
};

Rival with_spec(const WrongUpdate& wrong, std::string name,
                const std::function<void(OptimizerSpec&)>& change, std::optional<Cause> cause) {
  return {std::move(name),
          wrong.check.with([change](ParameterGroup& group) { change(group.optimizer); }), cause};
}

int64_t number_of(const WrongUpdate& wrong) {
  const std::string& worst = worst_of(wrong.comparisons)->tensor;
  return wrong.record.group_of(worst, wrong.check.optimizer()).update.value_or(wrong.number);
}

std::vector<Rival> with_other_settings(const WrongUpdate& wrong) {
  std::vector<Rival> rivals;
  const auto add = [&](std::string name, const std::function<void(OptimizerSpec&)>& change) {
    rivals.push_back(with_spec(wrong, std::move(name), change, Cause::wrong_setting));
  };
  add("no weight decay was applied", [](auto& other) { other.weight_decay = 0; });
  add("the two betas are swapped", [](auto& other) { std::swap(other.beta1, other.beta2); });
  add("the betas are 0.9 and 0.999, and not the optimizer's own",
      [](auto& other) { std::tie(other.beta1, other.beta2) = std::pair{0.9, 0.999}; });
  add("eps is 1e-8, and not the optimizer's own", [](auto& other) { other.eps = 1e-8; });
  add("the rate is still that of the first step",
      [rate = wrong.first_rate](auto& other) { other.lr = rate; });

  // A tensor that has sat steps out has a count of its own: n becomes times * n + shift.
  const auto counting = [&](const UpdateCheck& check, int64_t times, int64_t shift) {
    return check.with([times, shift, number = wrong.number](ParameterGroup& group) {
      group.update = std::max<int64_t>(times * group.update.value_or(number) + shift, 1);
    });
  };
  const int64_t right = number_of(wrong);
  const UpdateCheck reset = wrong.check.without_slots();
  rivals.push_back({"the moments were reset to zero", reset, Cause::wrong_setting});
  rivals.push_back({"the moments and their step count were reset", counting(reset, 0, 1),
                    Cause::wrong_update_count});
  std::set<int64_t> tried;
  for (const auto& [times, shift] : {std::pair{1, -1}, {1, 1}, {0, 1}, {2, 0}}) {
    const int64_t number = times * right + shift;
    if (number < 1 || !tried.insert(number).second) continue;
    rivals.push_back({fmt::format("the bias correction is that of update {}, and this is update {}",
                                  number, right),
                      counting(wrong.check, times, shift), Cause::wrong_update_count});
  }
  return rivals;
}

std::vector<Rival> other_algorithms(const WrongUpdate& wrong) {
  std::vector<Rival> rivals;
  const auto add = [&](std::string name, const std::function<void(OptimizerSpec&)>& change) {
    rivals.push_back(with_spec(wrong, std::move(name), change, std::nullopt));
  };
  for (size_t i = 0; i < names_of(LambVariant{}).size(); ++i) {
    const auto variant = static_cast<LambVariant>(i);
    add(fmt::format("the update matches LAMB's {} variant", name_of(variant)),
        [variant](auto& other) {
          other.algorithm = Algorithm::lamb;
          other.variant = variant;
        });
  }
  add("the update matches AdamW", [](auto& other) { other.algorithm = Algorithm::adamw; });
  add("the update matches Adam, whose decay is added to the gradient", [](auto& other) {
    if (other.weight_decay > 0) other.algorithm = Algorithm::adam;
  });
  add("the update matches SGD without momentum", [](auto& other) {
    other.algorithm = Algorithm::sgd;
    other.momentum = {};
  });
  double decay = wrong.check.optimizer().weight_decay;
  for (const auto& [name, group] : wrong.record.groups)
    decay = std::max(decay, group->optimizer.weight_decay);
  add("weight decay reached tensors that no_decay exempts", [decay](auto& other) {
    other.no_decay = {};
    if (other.weight_decay == 0) other.weight_decay = decay;
  });
  add("the gradient was not clipped", [](auto& other) { other.clip_norm.reset(); });
  return rivals;
}

// Those with which every tensor would pass.
std::vector<Rival> matching(const WrongUpdate& wrong, std::vector<Rival> rivals) {
  // One wrong tensor rules most rivals out, at a small part of the cost.
  const std::string& worst = worst_of(wrong.comparisons)->tensor;
  const TensorMap one{{worst, wrong.weights.at(worst)}};
  const auto algorithm_of = [&](const std::string& name) {
    return wrong.record.group_of(name, wrong.check.optimizer()).optimizer.algorithm;
  };
  TensorMap same_algorithm = wrong.weights;
  std::erase_if(same_algorithm,
                [&](const auto& each) { return algorithm_of(each.first) != algorithm_of(worst); });
  std::erase_if(rivals, [&](const Rival& rival) {
    const auto passes = [&](const TensorMap& weights) {
      return all_pass(UpdateCheck(rival.check).compare_update(wrong.record, weights, wrong.number));
    };
    return !passes(one) || !passes(same_algorithm);
  });
  return rivals;
}

std::string names_in(const std::vector<Rival>& rivals) {
  return fmt::format("{}", fmt::join(rivals | std::views::transform(&Rival::name), "; or "));
}

/// Elements [begin, end) of a flat tensor moved by `factor` times their true change.
struct Piece {
  int64_t begin;
  int64_t end;
  double factor;
};

// Cuts the tensor into pieces with a factor each, always where that lowers the squared error most,
// until the error is within `allowed`. Empty if too many pieces would be needed.
std::vector<Piece> fit_pieces(const at::Tensor& change, const at::Tensor& truth, double allowed) {
  const auto part = [](const at::Tensor& all, const Piece& piece) {
    return all.slice(0, piece.begin, piece.end);
  };
  const auto most = std::clamp<size_t>(truth.numel() / kElementsPerPiece, 1, kMostPieces);
  std::vector<Piece> pieces{{0, truth.numel()}};
  while (pieces.size() <= most) {
    double squares = 0;
    double largest = 1;
    std::tuple<double, size_t, int64_t> best_cut{0, 0, 0};  // its gain, its piece, its place
    for (size_t i = 0; i < pieces.size(); ++i) {
      Piece& piece = pieces[i];
      const at::Tensor t = part(truth, piece);
      const double size = inner_product(t, t);
      piece.factor = size == 0 ? 1 : inner_product(part(change, piece), t) / size;
      largest = std::max(largest, piece.factor);
      const at::Tensor error = part(change, piece) - piece.factor * t;
      squares += inner_product(error, error);
      // The error is orthogonal to t, so what lies along it before a cut is missing after it.
      const at::Tensor along = (error * t).cumsum(0).square();
      const at::Tensor before = t.square().cumsum(0);
      const at::Tensor gain = at::nan_to_num(along / before + along / (size - before), 0, 0, 0);
      if (t.numel() < 2) continue;
      const auto [value, index] = gain.slice(0, 0, -1).max(0);
      best_cut =
          std::max(best_cut, {value.item<double>(), i, piece.begin + index.item<int64_t>() + 1});
    }
    if (std::sqrt(squares) <= allowed * largest) return pieces;
    const auto [gain, i, place] = best_cut;
    if (gain == 0) break;
    const int64_t end = std::exchange(pieces[i].end, place);
    pieces.insert(pieces.begin() + static_cast<int64_t>(i) + 1, {place, end});
  }
  return {};
}

std::string describe_pieces(const std::string& name, const std::vector<Piece>& pieces, bool lamb) {
  std::vector<std::string> factors;
  factors.reserve(pieces.size());
  for (const Piece& piece : pieces) factors.push_back(fmt::format("{:.4g}", piece.factor));
  const bool halves = pieces.size() == 2 && pieces[0].end == (pieces[1].end + 1) / 2;
  return fmt::format(
      "the {} of {} have different {}: {} times the whole tensor's, with the first cut "
      "at element {} of {}",
      halves ? "halves" : fmt::format("{} pieces", pieces.size()), name,
      lamb ? "trust ratios" : "step sizes", fmt::join(factors, " and "), pieces[0].end,
      pieces.back().end);
}

// For an update whose every element went the right way, but not the right distance.
std::string step_size_hint(const WrongUpdate& wrong) {
  std::map<std::string, double> allowances;
  std::set<std::string> failed;
  for (const Comparison& comparison : wrong.comparisons) {
    if (comparison.quantity == "direction") allowances[comparison.tensor] = comparison.allowed;
    if (comparison.passes()) continue;
    if (comparison.quantity != "direction" && comparison.quantity != "length") return "";
    failed.insert(comparison.tensor);
  }
  const bool lamb = wrong.check.optimizer().algorithm == Algorithm::lamb;
  std::string split;
  std::vector<double> factors;
  bool all_zero = true;
  for (const std::string& name : failed) {
    const at::Tensor before = wrong.weights.at(name).to(at::kDouble);
    const at::Tensor change = wrong.record.after.weights.at(name).to(at::kDouble) - before;
    const at::Tensor truth = wrong.check.true_change(wrong.record, name, before, wrong.number);
    // Rounded weights can tell how far a whole tensor went, and no more.
    const bool rounded = wrong.weights.at(name).element_size() == 2;
    const std::vector<Piece> pieces =
        fit_pieces(change.flatten(), truth.flatten(),
                   rounded ? reference::l2_norm(truth) / 2 : allowances[name]);
    if (rounded && pieces.size() > 1) return "";
    if (pieces.empty()) return "";
    if (pieces.size() > 1 && (split.empty() || name == worst_of(wrong.comparisons)->tensor))
      split = describe_pieces(name, pieces, lamb);
    factors.push_back(pieces[0].factor);
    all_zero = all_zero && before.count_nonzero().item<int64_t>() == 0;
  }
  if (!split.empty()) return split;

  const auto [low, high] = std::ranges::minmax(factors);
  const std::string which =
      fmt::format("{} of the {} tensors", failed.size(), wrong.weights.size());
  if (low == 0 && high == 0) {
    return which + " did not move" +
           (lamb && all_zero ? "; they are all zero, where the trust ratio must be 1" : "");
  }
  if (high < 0) return which + " moved uphill";
  if (high - low <= kSameFactor * std::abs(high - 1)) {
    return fmt::format("{} moved the right way, but {:.7g} times as far as they should", which,
                       high);
  }
  return fmt::format(
      "{} moved the right way, but from {:.4g} to {:.4g} times as far as they should", which, low,
      high);
}

}  // namespace

std::optional<WrongSetting> wrong_setting(const WrongUpdate& wrong) {
  const Comparison& worst = *worst_of(wrong.comparisons);
  // At the first update many algorithms step alike, and 16-bit weights hide their differences.
  if (wrong.record.group_of(worst.tensor, wrong.check.optimizer()).guessed) {
    const UpdateCheck uncorrected =
        wrong.check.with([](ParameterGroup& group) { group.update = INT32_MAX; });
    std::vector<Rival> legal;
    legal.push_back({"Adam without bias correction", uncorrected});
    if (number_of(wrong) < 2 || worst.ratio() < kClearMiss ||
        wrong.weights.at(worst.tensor).element_size() == 2 || !matching(wrong, legal).empty())
      return std::nullopt;
  }
  const std::vector<Rival> matches = matching(wrong, with_other_settings(wrong));
  if (matches.empty()) return std::nullopt;
  return WrongSetting{matches[0].cause.value_or(Cause::wrong_setting), names_in(matches)};
}

std::string update_hint(const WrongUpdate& wrong) {
  const std::string hint = names_in(matching(wrong, other_algorithms(wrong)));
  return hint.empty() ? step_size_hint(wrong) : hint;
}

std::string norm_hint(const TensorMap& gradient, double reported, double allowed) {
  const double truth = reference::global_norm(gradient);
  std::string hint =
      fmt::format("the norm is given as {:.7g}, and its own gradient's is {:.7g}", reported, truth);
  std::vector<std::string> causes;
  for (const auto& [name, tensor] : gradient) {
    const double squares = inner_product(tensor, tensor);
    for (const auto& [sign, verb] : {std::pair{1, "counts {} twice"}, {-1, "leaves out {}"}}) {
      if (std::abs(std::sqrt(truth * truth + sign * squares) - reported) > allowed) continue;
      causes.push_back(fmt::format(fmt::runtime(verb), name));
    }
  }
  // Among so many tensors, one is bound to fit a difference that is barely above the allowance.
  const bool sharp =
      std::abs(reported - truth) > 100 * static_cast<double>(gradient.size()) * allowed;
  return sharp && causes.size() == 1 ? hint + ": it " + causes[0] : hint;
}

}  // namespace twinstep

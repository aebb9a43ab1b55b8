#include "harness/judge/hints/gradient_hints.h"

#include "harness/judge/noise/allowance.h"
#include "harness/replay/blockwise.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_pinv.h>
#include <ATen/ops/stack.h>
#include <fmt/ranges.h>

namespace twinstep {
namespace {

// A factor is named only if it is this many times its rounding error away from 1.
constexpr double kSharpness = 5;
constexpr int64_t kSampleBudget = 1 << 25;  // elements of all documents' gradients together
constexpr int64_t kSamplesPerUnknown = 16;
constexpr double kSameWeight = 0.03;

struct WrongGradient {
  const Subject& subject;
  const StepRecord& record;
  const TensorMap& gradient;
  const ReferenceReplayer* reference;  // or null
  const TensorMap& truth;
  const Comparisons& comparisons;  // for their allowances
  double scale;                    // the multiple of the truth that is nearest to the gradient,
  double scale_doubt;              // and how far rounding may have moved that, relatively
};

// Whether the gradient would pass against `expected`, with allowances `size` times as large.
bool would_pass(const WrongGradient& wrong, const TensorMap& expected, double size) {
  return std::ranges::all_of(wrong.comparisons, [&](const Comparison& comparison) {
    const std::string& name = comparison.tensor;
    return name.empty() ||
           distance(wrong.gradient.at(name), expected.at(name)) <= size * comparison.allowed;
  });
}

TensorMap times(TensorMap tensors, double factor) {
  for (auto& [name, tensor] : tensors) tensor = tensor * factor;
  return tensors;
}

struct Candidate {
  double factor;
  std::string meaning;
};

std::vector<Candidate> candidates_for(const WrongGradient& wrong) {
  double tokens = 0;
  double labels = 0;
  double targets = 0;
  for (const Document& document : wrong.record.documents) {
    tokens += document.length();
    labels += document.length() - std::ranges::count(document.labels, kIgnoredLabel);
    targets += document.targets();
  }
  const auto documents = static_cast<double>(wrong.record.documents.size());
  const auto ranks = static_cast<double>(wrong.record.ranks.value_or(1));
  const auto micro_batches = static_cast<double>(wrong.record.micro_batches.value_or(1));
  const double loss_scale =
      wrong.reference != nullptr ? wrong.reference->loss_scale() : wrong.record.loss_scale;
  std::vector<Candidate> all{{ranks, "the number of ranks"},
                             {micro_batches, "the number of micro-batches"},
                             {documents, "the number of documents"},
                             {targets, "the number of targets"},
                             {loss_scale, "the loss scale"}};
  if (ranks > 1 && micro_batches > 1)
    all.push_back({ranks * micro_batches, "ranks times micro-batches"});
  const Layout& layout = wrong.record.observed.layout;
  for (const auto& [name, size] : layout.dimensions)
    all.push_back({static_cast<double>(size), "the size of the mesh dimension " + name});
  for (const auto& [way, size] : layout.ways) {
    const auto is_as_large = [&](const auto& dimension) { return dimension.second == size; };
    if (size == std::ssize(layout.data_ranks) ||
        std::ranges::any_of(layout.dimensions, is_as_large))
      continue;
    all.push_back({static_cast<double>(size),
                   way == "pipeline stages" ? "the number of " + way : "the ranks of " + way});
  }
  if (wrong.record.base) {
    all.push_back({static_cast<double>(wrong.record.base->micro_batches), "base's micro-batches"});
  }
  if (wrong.scale > 1 || targets == 0) return all;

  if (const auto clip = wrong.subject.optimizer.clip_norm) {
    all.push_back({reference::global_norm(wrong.truth) / *clip,
                   "its norm over clip_norm, as if it was recorded after clipping"});
  }
  const auto add_count = [&](double count, const char* what) {
    all.push_back(
        {count / targets, fmt::format("the {} {} over the {} targets", count, what, targets)});
  };
  if (wrong.subject.objective.weighting == Weighting::token) {
    add_count(labels, "labels before the shift");
    if (tokens != labels) add_count(tokens, "tokens, masked ones too,");
    add_count(tokens - documents, "tokens after the shift, masked ones too,");
  }
  return all;
}

std::string scale_hint(const WrongGradient& wrong) {
  if (!(wrong.scale > 0) || !would_pass(wrong, times(wrong.truth, wrong.scale), wrong.scale))
    return "";
  const double factor = std::max(wrong.scale, 1 / wrong.scale);
  std::string hint = fmt::format("the gradient is {:.{}f} times too {}", factor,
                                 factor < 1.01 ? 6 : 3, wrong.scale > 1 ? "large" : "small");
  if (factor - 1 < kSharpness * wrong.scale_doubt) return hint;

  const auto equals = [&](double value) {
    return std::abs(factor / value - 1) <= wrong.scale_doubt;
  };
  std::vector<std::string> meanings;
  for (const Candidate& candidate : candidates_for(wrong)) {
    if (equals(candidate.factor)) meanings.push_back(candidate.meaning);
  }
  if (!meanings.empty()) hint += fmt::format(", which equals {}", fmt::join(meanings, ", and "));
  const bool untold = !wrong.record.ranks || !wrong.record.micro_batches;
  if (untold && equals(std::round(factor)) && kSharpness * factor * wrong.scale_doubt < 1) {
    hint += "; a whole number: compare it with the number of ranks or micro-batches";
  }
  return hint;
}

// Where the tensors that fail are one multiple of the truth, and the others are right.
std::string partial_scale_hint(const WrongGradient& wrong) {
  Comparisons failing;
  double product = 0;
  double squares = 0;
  double allowed_squares = 0;
  for (const Comparison& each : wrong.comparisons) {
    if (each.passes() || each.tensor.empty()) continue;
    if (!failing.empty() && failing.back().tensor == each.tensor) continue;  // its scale
    failing.push_back(each);
    product += inner_product(wrong.gradient.at(each.tensor), wrong.truth.at(each.tensor));
    squares += each.size * each.size;
    allowed_squares += each.allowed * each.allowed;
  }
  if (squares == 0) return "";
  const std::string hint = scale_hint({.subject = wrong.subject,
                                       .record = wrong.record,
                                       .gradient = wrong.gradient,
                                       .reference = wrong.reference,
                                       .truth = wrong.truth,
                                       .comparisons = failing,
                                       .scale = product / squares,
                                       .scale_doubt = std::sqrt(allowed_squares / squares)});
  // A few numbers are always some multiple of the truth.
  if (hint.empty() || wrong.truth.at(failing[0].tensor).numel() < 4) return "";
  const std::string which = failing.size() == 1
                                ? failing[0].tensor
                                : fmt::format("{} tensors from {} to {}", failing.size(),
                                              failing.front().tensor, failing.back().tensor);
  return fmt::format("in {} alone, {}", which, hint);
}

// Where all that fails is tensors whose gradient is zero.
std::string absence_hint(const WrongGradient& wrong) {
  std::vector<std::string> absent;
  for (const Comparison& comparison : wrong.comparisons) {
    if (comparison.passes() || comparison.tensor.empty()) continue;
    if (reference::l2_norm(wrong.gradient.at(comparison.tensor)) > 0) return "";
    absent.push_back(comparison.tensor);
  }
  if (absent.size() < 2) return absent.empty() ? "" : absent[0] + " gets no gradient";
  return fmt::format("{} tensors get no gradient, from {} to {}", absent.size(), absent.front(),
                     absent.back());
}

/// Explains a gradient as a sum of the documents' own, with other weights than they should have.
class DocumentWeights {
 public:
  explicit DocumentWeights(const WrongGradient& wrong) : wrong_(wrong) {
    for (const Document& document : wrong.record.documents) {
      if (document.targets() == 0) continue;
      documents_.push_back(&document);
      denominator_ += share_of(document);
    }
  }

  std::string hint() const {
    const auto count = std::ssize(documents_);
    int64_t parameters = 0;
    for (const auto& [name, tensor] : wrong_.truth) parameters += tensor.numel();
    if (count < 2 || std::min(parameters, kSampleBudget / count) < kSamplesPerUnknown * count)
      return "";
    const std::vector<double> weights = fit(/*stride=*/(parameters * count / kSampleBudget) | 1);
    return std::ranges::min(weights) > -kSameWeight && explains(weights) ? describe(weights) : "";
  }

 private:
  double share_of(const Document& document) const {
    return wrong_.subject.objective.weighting == Weighting::token
               ? static_cast<double>(document.targets())
               : 1;
  }

  // What the document adds to the true gradient.
  TensorMap term_of(const Document& document) const {
    return times(reference_gradient(wrong_.subject.model, wrong_.reference->weights(), {document},
                                    wrong_.subject.objective, {.dtype = at::kDouble})
                     .gradient,
                 share_of(document) / denominator_);
  }

  // Least squares on every `stride`-th element, so that no document's whole gradient is kept.
  std::vector<double> fit(int64_t stride) const {
    const auto sample = [&](const TensorMap& gradient) {
      std::vector<at::Tensor> parts;
      for (const auto& [name, truth] : wrong_.truth) {
        parts.push_back(gradient.at(name).flatten().slice(0, 0, {}, stride).to(at::kDouble));
      }
      return at::cat(parts);
    };
    std::vector<at::Tensor> samples;
    samples.reserve(documents_.size());
    for (const Document* document : documents_) samples.push_back(sample(term_of(*document)));
    const at::Tensor terms = at::stack(samples);  // [documents, sampled elements]
    // The unknowns are the changes from 1, so documents with equal gradients stay at 1.
    const at::Tensor error = sample(wrong_.gradient) - terms.sum(0);
    const at::Tensor weights = 1 + at::linalg_pinv(terms.mm(terms.t()), 1e-12).mv(terms.mv(error));
    return {weights.data_ptr<double>(), weights.data_ptr<double>() + weights.numel()};
  }

  // A weight for each document can fit a part of any error, so the fit must remove most of it.
  bool explains(const std::vector<double>& weights) const {
    TensorMap sum = times(wrong_.truth, 0);
    for (size_t i = 0; i < documents_.size(); ++i) {
      const TensorMap term = term_of(*documents_[i]);
      for (auto& [name, total] : sum) total.add_(term.at(name), weights[i]);
    }
    const TensorMap& found = wrong_.gradient;
    return would_pass(wrong_, sum, std::max(wrong_.scale, 1.0)) &&
           3 * distance(found, sum) < distance(found, times(wrong_.truth, wrong_.scale));
  }

  std::string describe(const std::vector<double>& weights) const {
    const auto [lowest, highest] = std::ranges::minmax(weights);
    const auto near = [&](double value) {
      return std::ranges::count_if(
          weights, [&](double each) { return std::abs(each - value) < kSameWeight * highest; });
    };
    if (near(0) > 0 && near(0) + near(highest) == std::ssize(weights)) {
      return fmt::format("{} of the {} documents add nothing to the gradient", near(0),
                         weights.size());
    }
    const bool by_token = wrong_.subject.objective.weighting == Weighting::token;
    std::vector<double> in_other_weighting;
    for (size_t i = 0; i < weights.size(); ++i) {
      const auto targets = static_cast<double>(documents_[i]->targets());
      in_other_weighting.push_back(by_token ? weights[i] * targets : weights[i] / targets);
    }
    const auto [low, high] = std::ranges::minmax(in_other_weighting);
    const char* other = by_token ? "; each document counts the same, whatever its length"
                                 : "; each target counts the same, whatever its document";
    return fmt::format(
        "documents are weighted unequally, from {:.3g} to {:.3g} times their share{}", lowest,
        highest, high < low * (1 + kSameWeight) ? other : "");
  }

  const WrongGradient& wrong_;
  std::vector<const Document*> documents_;  // that have a target
  double denominator_ = 0;
};

}  // namespace

std::string factor_hint(const GradientCheck& check, const StepRecord& record, double factor,
                        double doubt) {
  return scale_hint({.subject = check.subject(),
                     .record = record,
                     .gradient = record.gradient,
                     .reference = check.reference(),
                     .truth = check.truth(),
                     .comparisons = {},
                     .scale = factor,
                     .scale_doubt = doubt});
}

void add_gradient_hint(const GradientCheck& check, const StepRecord& record,
                       const TensorMap& gradient, Comparisons& comparisons) {
  const auto adds = [&](const std::string& hint, Cause cause) {
    if (!hint.empty()) add_hint(comparisons, hint, cause);
    return !hint.empty();
  };
  if (adds(reference::global_norm(gradient) == 0 ? "the gradient is zero" : "", Cause::no_gradient))
    return;
  const WrongGradient wrong{.subject = check.subject(),
                            .record = record,
                            .gradient = gradient,
                            .reference = check.reference(),
                            .truth = check.truth(),
                            .comparisons = comparisons,
                            .scale = check.scale_of(gradient),
                            .scale_doubt = check.scale_doubt()};
  if (adds(absence_hint(wrong), Cause::no_gradient) || adds(scale_hint(wrong), Cause::wrong_scale))
    return;
  if (check.reference() == nullptr || !adds(DocumentWeights(wrong).hint(), Cause::unequal_weights))
    adds(partial_scale_hint(wrong), Cause::wrong_scale);
}

}  // namespace twinstep

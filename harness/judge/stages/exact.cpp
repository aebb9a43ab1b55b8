#include "harness/judge/stages/exact.h"

#include "harness/judge/noise/allowance.h"

#include <ATen/ops/isfinite.h>
#include <fmt/format.h>

#include <algorithm>

namespace twinstep {
namespace {

// Without what has no bearing on the loss.
Document as_trained(Document document) {
  if (!document.labels.empty()) document.labels[0] = kIgnoredLabel;  // never a target
  if (document.targets() == 0) document.advantage = 0;
  document.clipped.clear();
  return document;
}

}  // namespace

std::optional<Comparison> find_unusable(Stage stage, const std::string& quantity,
                                        const std::vector<Parameter>& parameters,
                                        const TensorMap& found) {
  for (const Parameter& parameter : parameters) {
    const auto tensor = found.find(parameter.name);
    std::string hint;
    std::optional<Cause> cause;
    if (tensor == found.end()) {
      hint = "the tensor is missing";
    } else if (tensor->second.sizes() != parameter.shape) {
      hint = "the tensor has another shape";
    } else if (!at::isfinite(tensor->second).all().item<bool>()) {
      hint = "the tensor holds a NaN or an infinity";
      cause = Cause::not_finite;
    } else {
      continue;
    }
    Comparison failure = unusable(stage, quantity, hint, parameter.name);
    failure.cause = cause;
    return failure;
  }
  return std::nullopt;
}

Comparison compare_exactly(Stage stage, const std::string& quantity, const TensorMap& found,
                           const TensorMap& expected) {
  Comparison worst{.stage = stage, .quantity = quantity};
  for (const auto& [name, twin] : expected) {
    const auto tensor = found.find(name);
    if (tensor == found.end() || tensor->second.sizes() != twin.sizes()) {
      return unusable(stage, quantity, "the tensor is missing", name);
    }
    if (tensor->second.dtype() == twin.dtype() && tensor->second.equal(twin)) continue;
    const double error = distance(tensor->second, twin);
    if (std::isnan(error) || error > worst.error) worst = {stage, name, quantity, error};
  }
  return worst;
}

Comparison compare_counts(Stage stage, const std::string& quantity, FlopCount found,
                          FlopCount expected) {
  if (found == expected) return {.stage = stage, .quantity = quantity};
  return {
      .stage = stage,
      .quantity = quantity,
      .error = std::max(std::abs(found.approximate() - expected.approximate()), 1.0),
      .hint = fmt::format("counted {}, and the reference {}", found.decimal(), expected.decimal())};
}

void copy_clipped(const std::vector<Document>& found, std::vector<Document>& expected) {
  std::multimap<Document, std::vector<bool>> sides;
  for (const Document& document : found) {
    if (!document.clipped.empty()) sides.emplace(as_trained(document), document.clipped);
  }
  for (Document& document : expected) {
    if (auto own = sides.extract(as_trained(document))) document.clipped = std::move(own.mapped());
  }
}

Comparison compare_documents(std::vector<Document> found, std::vector<Document> expected) {
  for (std::vector<Document>* documents : {&found, &expected}) {
    for (Document& document : *documents) document = as_trained(std::move(document));
    std::ranges::sort(*documents, std::less());
  }
  std::vector<Document> common;
  std::ranges::set_intersection(found, expected, std::back_inserter(common), std::less());
  const size_t missing = expected.size() - common.size();
  const size_t extra = found.size() - common.size();

  Comparison comparison{Stage::data, "", "documents", static_cast<double>(missing + extra)};
  if (missing > 0 &&
      std::ranges::equal(found, expected, {}, &Document::input_ids, &Document::input_ids)) {
    comparison.hint =
        fmt::format("the tokens are right, but {} of the {} documents have other labels{}", missing,
                    expected.size(),
                    std::ranges::any_of(expected, &Document::advantage)
                        ? ", advantages or old log-probabilities"
                        : "");
  } else if (!comparison.passes()) {
    comparison.hint =
        fmt::format("{} of the step's {} documents are missing, and {} others are there", missing,
                    expected.size(), extra);
  }
  return comparison;
}

}  // namespace twinstep

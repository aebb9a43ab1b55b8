#include "harness/judge/modules/module_check.h"

#include "harness/judge/modules/wrong_tokens.h"
#include "harness/judge/noise/allowance.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

// A token's own sample of the noise may be small by chance, so it gets at least the typical one.
std::vector<Token> tokens_of(const ModuleMeasure& measure) {
  if (!measure.tokens.defined()) return {};
  const auto table = measure.tokens.accessor<double, 2>();
  const double typical = 1 / std::sqrt(table.size(1));
  std::vector<Token> tokens;
  for (int64_t t = 0; t < table.size(1); ++t) {
    const auto of = [&](TokenRow row) { return table[static_cast<int>(row)][t]; };
    tokens.push_back(
        {.error = std::isnan(of(TokenRow::error)) ? INFINITY : of(TokenRow::error),
         .allowed = kNoiseMultiple * std::max(of(TokenRow::noise), typical * measure.noise) +
                    measure.roundoff * std::max(of(TokenRow::size), typical * measure.size),
         .size = of(TokenRow::size),
         .position = std::llround(of(TokenRow::position)),
         .length = std::llround(of(TokenRow::length))});
  }
  return tokens;
}

std::string cause_of(const ModuleMeasure& measure, double allowed) {
  if (measure.method == Method::finite_differences)
    return "its backward is not the derivative of its own forward";
  if (measure.method == Method::first_pass && measure.direction == Direction::backward)
    return "it overwrites the gradient that it was given, which is still needed";
  if (measure.method == Method::first_pass)
    return "when it is computed again for backward, it does not repeat its first pass";
  if (measure.method == Method::choice)
    return "it passes over a better score, and not by a near tie";
  const double factor = 1 + measure.scale_error;
  const double along = measure.scale_error * measure.size;
  const double across = std::sqrt(std::max(measure.error * measure.error - along * along, 0.0));
  // The subtraction leaves a rounding of its own.
  if (!(across <= std::max(std::abs(factor), 1.0) * allowed + 1e-6 * measure.error)) return "";
  if (std::abs(factor) < 1e-6) return fmt::format("its {} is zero", measure.quantity);
  return fmt::format("its {} is {:.4g} times what it should be", measure.quantity, factor);
}

}  // namespace

Comparison compare_as_a_whole(const ModuleMeasure& measure) {
  const bool in_loss =
      measure.direction == Direction::forward && measure.method != Method::first_pass;
  Comparison whole{.stage = in_loss ? Stage::loss : Stage::gradient,
                   .tensor = measure.tensor,
                   .quantity = measure.quantity,
                   .error = measure.error,
                   .allowed = kNoiseMultiple * measure.noise + measure.roundoff * measure.size,
                   .size = measure.size};
  if (measure.module) whole.module = {*measure.module, measure.direction};
  return whole;
}

Comparison compare_module(const ModuleMeasure& measure) {
  const Comparison whole = compare_as_a_whole(measure);
  Comparison shown = whole;
  const auto consider = [&](const char* aspect, double error, double allowed, double size) {
    if (!shown.passes() || error <= shown.ratio() * allowed) return;
    shown.quantity = measure.quantity + aspect;
    std::tie(shown.error, shown.allowed, shown.size) = std::tuple{error, allowed, size};
  };

  const std::vector<Token> tokens = tokens_of(measure);
  const bool sampled = measure.method == Method::plain_code || measure.method == Method::choice;
  for (const Token& each : tokens) {
    if (sampled) consider(", at one token", each.error, each.allowed, each.size);
  }
  if (measure.method == Method::plain_code && measure.size > 0) {
    const double noise =
        std::max(measure.scale_noise, kNoiseAlongTruth * measure.noise / measure.size);
    consider(", in scale", std::abs(measure.scale_error), kNoiseMultiple * noise + measure.roundoff,
             1);
  }
  if (shown.passes()) return shown;
  if (measure.method == Method::finite_differences) shown.cause = Cause::wrong_derivative;
  if (measure.method == Method::first_pass && measure.direction == Direction::forward)
    shown.cause = Cause::recomputed_differently;
  shown.site = measure.site;
  shown.tokens = describe_wrong_tokens(tokens);
  shown.hint = shown.quantity.ends_with("token") ? "" : cause_of(measure, whole.allowed);
  if (measure.rank)
    shown.hint += fmt::format("{}on rank {}", shown.hint.empty() ? "" : ", ", *measure.rank);
  return shown;
}

std::string describe_sampled_tokens(const ModuleMeasure& measure) {
  const std::vector<Token> tokens = tokens_of(measure);
  std::vector<int64_t> positions;
  for (const Token& each : tokens) {
    if (each.error > each.allowed) positions.push_back(each.position);
  }
  if (positions.empty()) return "";
  const auto [lowest, highest] = std::ranges::minmax(positions);
  return fmt::format("at {} of {} sampled tokens, {} of a document", positions.size(),
                     tokens.size(),
                     lowest == highest ? fmt::format("at position {}", lowest)
                                       : fmt::format("from position {} to {}", lowest, highest));
}

std::vector<ModuleMeasure> worst_of_each_module(const std::vector<ModuleMeasure>& measures) {
  std::vector<ModuleMeasure> kept;
  std::map<std::tuple<std::optional<std::string>, Direction, Method>, std::pair<size_t, double>>
      places;
  for (const ModuleMeasure& each : measures) {
    const double ratio = compare_module(each).ratio();
    const auto [found, is_new] =
        places.try_emplace({each.module, each.direction, each.method}, kept.size(), ratio);
    auto& [place, worst] = found->second;
    if (is_new) kept.push_back(each);
    if (ratio > worst) kept[place] = each;
    worst = std::max(worst, ratio);
  }
  std::ranges::stable_sort(kept, {}, &ModuleMeasure::direction);
  return kept;
}

}  // namespace twinstep

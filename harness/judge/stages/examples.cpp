#include "harness/judge/stages/examples.h"

#include "harness/judge/noise/allowance.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <ranges>

namespace twinstep {
namespace {

constexpr size_t kExamplesNamed = 3;
constexpr size_t kTokensShown = 6;

bool same_document(const Example& a, const Example& b) {
  const auto& [shorter, longer] = std::minmax(
      a.tokens, b.tokens, [](const auto& x, const auto& y) { return x.size() < y.size(); });
  const auto [ours, rest] = std::ranges::mismatch(shorter, longer);
  if (ours != shorter.end()) return false;
  return rest == longer.end() ||
         std::all_of(rest + 1, longer.end(), [&](int64_t each) { return each == longer.back(); });
}

bool same_row(const Example& a, const Example& b, double roundoff) {
  const auto near = [&](double x, double y) {
    return std::abs(x - y) <= kNoiseMultiple * roundoff * a.sketch[0];
  };
  return a.size == b.size && std::ranges::equal(a.sketch, b.sketch, near);
}

std::string describe_example(const std::vector<Example>& all, size_t index) {
  const Example& example = all[index];
  const bool ranks = std::ranges::any_of(all, [](const Example& each) { return each.rank > 0; });
  std::string place = fmt::format("number {} of {}{}", index + 1, all.size(),
                                  ranks ? fmt::format(", on rank {}", example.rank) : "");
  if (example.tokens.empty()) return place;
  return fmt::format("{} ({} tokens: {}{})", place, example.tokens.size(),
                     fmt::join(example.tokens | std::views::take(kTokensShown), " "),
                     example.tokens.size() > kTokensShown ? " ..." : "");
}

std::string describe_lonely(const NamedExamples& side, const std::vector<size_t>& lonely,
                            const char* other) {
  std::vector<std::string> named;
  for (const size_t index : lonely | std::views::take(kExamplesNamed))
    named.push_back(describe_example(side.examples, index));
  if (lonely.size() > kExamplesNamed) named.emplace_back("...");
  const Example& first = side.examples[lonely[0]];
  const bool repeats = !first.tokens.empty() &&
                       std::ranges::count(side.examples, first.tokens, &Example::tokens) > 1;
  return fmt::format("{} saw {} {}{} that {} did not{}: {}", side.name, lonely.size(),
                     first.tokens.empty() ? "row" : "document", lonely.size() == 1 ? "" : "s",
                     other, repeats ? ", or not as often" : "", fmt::join(named, "; "));
}

bool holds_a_part(const Example& whole, const Example& part) {
  return part.tokens.size() > 2 && part.tokens.size() < whole.tokens.size() &&
         !std::ranges::search(whole.tokens, part.tokens).empty();
}

}  // namespace

ExampleComparison compare_examples(const NamedExamples& found, const NamedExamples& expected,
                                   Precision precision) {
  const std::vector<Example>& ours = found.examples;
  const std::vector<Example>& theirs = expected.examples;
  ExampleComparison result{.comparison = {.stage = Stage::data, .quantity = "documents"}};
  result.comparable = !ours.empty() && !theirs.empty() && ours[0].size == theirs[0].size;

  std::vector<size_t> only_ours(ours.size());
  std::vector<size_t> only_theirs(theirs.size());
  std::iota(only_ours.begin(), only_ours.end(), 0);
  std::iota(only_theirs.begin(), only_theirs.end(), 0);
  const auto pair_off = [&](const auto& same) {
    std::erase_if(only_ours, [&](size_t own) {
      const auto twin = std::ranges::find_if(
          only_theirs, [&](size_t other) { return same(ours[own], theirs[other]); });
      if (twin == only_theirs.end()) return false;
      only_theirs.erase(twin);
      ++result.twins;
      return true;
    });
  };
  const double roundoff = chain_roundoff(dtype_of(precision));
  const auto same_targets = [](const Example& a, const Example& b) {
    return !a.targets || !b.targets || a.targets == b.targets;
  };
  pair_off([&](const Example& a, const Example& b) {
    return a.tokens == b.tokens && same_targets(a, b) && same_row(a, b, roundoff);
  });
  pair_off([&](const Example& a, const Example& b) {
    return !a.tokens.empty() && !b.tokens.empty() && same_document(a, b) && same_targets(a, b);
  });

  std::vector<std::string> findings;
  if (!only_ours.empty()) findings.push_back(describe_lonely(found, only_ours, expected.name));
  if (!only_theirs.empty()) findings.push_back(describe_lonely(expected, only_theirs, found.name));
  for (const size_t other : only_ours.empty() ? std::vector<size_t>() : only_theirs) {
    const Example& a = ours[only_ours[0]];
    const Example& b = theirs[other];
    if (!a.tokens.empty() && a.tokens == b.tokens) {
      findings.push_back(fmt::format("the first has the same tokens in both, but {} targets and {}",
                                     a.targets.value_or(0), b.targets.value_or(0)));
    } else if (holds_a_part(a, b) || holds_a_part(b, a)) {
      findings.emplace_back("one is a part of another: it was cut, or packed without a boundary");
    } else {
      continue;
    }
    break;
  }
  result.comparison.error = static_cast<double>(only_ours.size() + only_theirs.size());
  result.comparison.hint = fmt::format("{}", fmt::join(findings, ". "));
  return result;
}

}  // namespace twinstep

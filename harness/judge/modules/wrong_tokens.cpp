#include "harness/judge/modules/wrong_tokens.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>

namespace twinstep {
namespace {

// A region is named if at least this share of it is wrong, and chance would not put all there.
constexpr double kLeastWrongShare = 0.5;
constexpr double kMostChance = 0.01;
constexpr double kLargestShare = 0.95;  // of the batch; a larger region tells nothing

struct Region {
  std::string words;
  std::function<bool(int64_t row)> has;
};

// The head, and the end of the last block, may have only the rows with a target.
bool has_every_row(const std::vector<Token>& tokens) {
  int64_t next = 0;
  for (const Token& each : tokens) {
    if (each.position != 0 && each.position != next) return false;
    next = each.position + 1;
  }
  return true;
}

// Each is the smallest of its kind that holds all the wrong rows.
std::vector<Region> regions_around(const std::vector<Token>& tokens,
                                   const std::vector<int64_t>& wrong) {
  const auto position = [&tokens](int64_t row) { return tokens[row].position; };
  const auto to_end = [&tokens](int64_t row) { return tokens[row].length - tokens[row].position; };
  const int64_t lowest = position(std::ranges::min(wrong, {}, position));
  const int64_t highest = position(std::ranges::max(wrong, {}, position));
  const int64_t tail = to_end(std::ranges::max(wrong, {}, to_end));
  const int64_t first = wrong.front();
  const auto some = [](int64_t count) {
    return count == 1 ? "token" : fmt::format("{} tokens", count);
  };
  std::vector<Region> regions{
      {fmt::format("from position {} of a document on", lowest),
       [=](int64_t row) { return position(row) >= lowest; }},
      {fmt::format("in the first {} after a document's start", some(highest + 1)),
       [=](int64_t row) { return position(row) <= highest; }},
      {fmt::format("in the last {} of a document", some(tail)),
       [=](int64_t row) { return to_end(row) <= tail; }}};
  const std::string from =
      has_every_row(tokens) ? fmt::format("from row {} on", first) : "of those with a target";
  regions.push_back(
      {fmt::format("in the batch's last {}, {}", some(std::ssize(tokens) - first), from),
       [=](int64_t row) { return row >= first; }});
  if (has_every_row(tokens) && first > position(first)) {
    regions.insert(regions.begin(), {"in the documents that follow another, from their start on",
                                     [=](int64_t row) { return row > position(row); }});
  }
  return regions;
}

}  // namespace

std::string describe_wrong_tokens(const std::vector<Token>& tokens) {
  std::vector<int64_t> wrong;
  std::vector<int64_t> telling;  // the rows at which an error could show
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    const Token& token = tokens[row];
    if (token.error > token.allowed) wrong.push_back(row);
    if (token.error > token.allowed || token.size > token.allowed) telling.push_back(row);
  }
  if (wrong.empty()) return "";
  const std::string count = fmt::format("at {} of {} tokens", wrong.size(), tokens.size());

  std::string where;
  double smallest = kLargestShare * static_cast<double>(telling.size());
  const auto found = static_cast<double>(wrong.size());
  for (const Region& region : regions_around(tokens, wrong)) {
    const auto size = static_cast<double>(std::ranges::count_if(telling, region.has));
    const double chance = std::pow(size / static_cast<double>(telling.size()), found);
    const bool is_exact = size == found;
    if (size >= smallest || found < kLeastWrongShare * size || (chance > kMostChance && !is_exact))
      continue;
    smallest = size;
    where = ", " + region.words;
  }
  if (where.empty() && found < kLeastWrongShare * smallest) {
    const std::string row = has_every_row(tokens) ? fmt::format(" in row {},", wrong[0]) : "";
    where =
        fmt::format(", the first{} at position {} of its document", row, tokens[wrong[0]].position);
  }
  return count + where;
}

}  // namespace twinstep

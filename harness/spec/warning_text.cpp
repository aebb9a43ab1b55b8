#include "harness/spec/warning_text.h"

#include <fmt/ranges.h>

#include <ranges>

namespace twinstep {

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 4;
  std::string shown = fmt::format("{}", fmt::join(names | std::views::take(kShown), ", "));
  if (names.size() <= kShown) return shown;
  return fmt::format("{} and {} more", shown, names.size() - kShown);
}

std::vector<std::string> lines_of(std::span<const Warning> warnings) {
  std::map<std::string, std::vector<std::string>> tensors;
  for (const auto& [tensor, message, cause] : warnings) {
    std::vector<std::string>& names =
        tensors[cause ? fmt::format("{} [{}]", message, name_of(*cause)) : message];
    if (!tensor.empty()) names.push_back(tensor);
  }
  std::vector<std::string> lines;
  lines.reserve(tensors.size());
  for (const auto& [message, names] : tensors)
    lines.push_back(names.empty() ? message : fmt::format("{}: {}", some_of(names), message));
  return lines;
}

}  // namespace twinstep

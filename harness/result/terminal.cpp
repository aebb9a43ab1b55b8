#include "harness/result/terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

namespace twinstep {

std::string format_table(const Table& rows, const std::vector<size_t>& right_aligned) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const bool right = std::ranges::count(right_aligned, i) > 0;
      line += fmt::format(fmt::runtime(right ? "{:>{}}  " : "{:<{}}  "), row[i], widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string wrapped(const std::string& text, const std::string& head) {
  constexpr size_t kColumns = 100;
  std::string lines;
  std::string line = head;
  std::istringstream words(text);
  for (std::string word; words >> word; line += word) {
    if (line.size() > head.size() && line.size() + 1 + word.size() > kColumns) {
      lines += std::exchange(line, std::string(head.size(), ' ')) + "\n";
    }
    if (line.size() > head.size()) line += ' ';
  }
  return lines + line + "\n";
}

std::string format_notices(const std::vector<std::string>& notices) {
  std::string text;
  for (const std::string& notice : notices) text += fmt::format("note: {}\n", notice);
  return text;
}

std::string with_commas(const std::string& digits) {
  std::string text = digits;
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, 1, ',');
  return text;
}

std::string in_units(double value, const std::string& unit) {
  constexpr std::array kPrefixes{"", "k", "M", "G", "T", "P", "E", "Z", "Y"};
  size_t power = 0;
  for (; value >= 999.5 && power + 1 < kPrefixes.size(); ++power) value /= 1000;
  return fmt::format("{:.3g} {}{}", value, kPrefixes[power], unit);
}

std::string format_seconds(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s", seconds);
  return fmt::format("{:.{}f} ms", seconds * 1000, seconds >= 0.1 ? 0 : seconds >= 0.01 ? 1 : 2);
}

std::string format_speedup(const Speedup& speedup) {
  return fmt::format("{:.2f}x [{:.2f}, {:.2f}]", speedup.value, speedup.low, speedup.high);
}

std::string printable(const std::string& text) {
  std::string clean = Json::parse(to_text(text));
  std::ranges::replace_if(
      clean, [](unsigned char c) { return c != '\n' && std::iscntrl(c) != 0; }, ' ');
  for (const char* banned : {"\uFFFE", "\uFFFF"}) {  // XML forbids them
    for (size_t at = 0; (at = clean.find(banned, at)) != std::string::npos;) {
      clean.replace(at, 3, "\uFFFD");
    }
  }
  return clean;
}

}  // namespace twinstep

#include "harness/io/spelling.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace twinstep {

std::string normalized(std::string word) {
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  if (word.starts_with("torch.")) word.erase(0, word.find('.') + 1);
  static const std::map<std::string, std::string> kSynonyms{
      {"float32", "fp32"}, {"bfloat16", "bf16"}, {"float16", "fp16"}};
  const auto synonym = kSynonyms.find(word);
  return synonym == kSynonyms.end() ? word : synonym->second;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

std::string nearest_name(const std::string& word, const std::vector<std::string>& names) {
  const std::string wanted = normalized(word);
  return std::ranges::min(names, {}, [&](const std::string& name) {
    return std::pair{name.find(wanted) == std::string::npos, edit_distance(wanted, name)};
  });
}

}  // namespace twinstep

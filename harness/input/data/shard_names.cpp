#include "harness/input/data/shard_names.h"

#include "harness/input/data/record.h"
#include "harness/io/errors.h"

#include <algorithm>
#include <map>
#include <regex>

namespace twinstep {
namespace {

using Words = std::multiset<std::string>;

// In lower case. "myTest_01/a" has my, test and a.
Words words_of(const std::string& name) {
  static const std::regex hump("([a-z])([A-Z])");
  static const std::regex held_out("(h[eo]ld)[-_ ]out");
  const std::string spaced = lower_case(std::regex_replace(name, hump, "$1 $2"));
  Words words;
  std::string word;
  for (const char c : std::regex_replace(spaced, held_out, "$1out") + " ") {
    if ((c >= 'a' && c <= 'z') || static_cast<unsigned char>(c) > 127) {
      word += c;
    } else if (!word.empty()) {
      words.insert(std::exchange(word, ""));
    }
  }
  return words;
}

Words matching(Words words, const std::regex& pattern) {
  std::erase_if(words, [&](const std::string& word) { return !std::regex_match(word, pattern); });
  return words;
}

Words words_between_braces(const Path& source) {
  const std::string pattern = source;
  const size_t first = pattern.find('{');
  if (first == std::string::npos) return {};
  return words_of(pattern.substr(first, pattern.rfind('}') - first));
}

bool is_ending(const std::string& name) {
  static const std::set<std::string> endings{
      "json",    "jsonl", "jsonlines", "ndjson",  "csv",   "tsv", "txt",
      "parquet", "pq",    "arrow",     "feather", "ipc",   "gz",  "gzip",
      "zst",     "zstd",  "xz",        "bz2",     "bzip2", "bak", "orig"};
  return endings.contains(lower_case(name));
}

// The same for a.jsonl, a.jsonl.gz and parquet/a.parquet.
Path without_formats(const Path& file) {
  Path shard;
  for (Path part : file) {
    while (part.has_extension() && is_ending(part.extension().string().substr(1)))
      part = part.stem();
    if (!is_ending(part)) shard /= part;
  }
  return shard;
}

}  // namespace

// Words that all the names share, such as those of /home/dev/eval-harness, tell no files apart.
void require_one_split(const Path& source, const std::vector<Path>& files) {
  static const std::regex training("train(ing)?(sets?|data|split)?");
  const std::string usual =
      "(train|dev|mini)?(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|h[eo]ldout)"
      "(sets?|data|split|mini)?";
  // These are everyday words too, and name a split only beside one that is called train.
  const std::string rare = "tests|tst|evals|evaluate|validate|devel(opment)?|unseen";

  std::vector<Words> names;
  names.reserve(files.size());
  for (const Path& file : files) names.push_back(words_of(file));
  const bool beside_train = std::ranges::any_of(names, [&](const Words& name) {
    return matching(name, training) != matching(names[0], training);
  });
  const std::regex held_out(beside_train ? usual + "|" + rare : usual);
  const Words meant = words_between_braces(source);
  for (Words& name : names) {
    name = matching(std::move(name), held_out);
    for (const std::string& word : meant) name.erase(word);
  }

  const auto other =
      std::ranges::find_if(names, [&](const Words& name) { return name != names[0]; });
  if (other == names.end()) return;
  throw InputError(
      "{}: {} and {} are of different splits, by their names, and held-out data is not for "
      "training; choose one split with a glob such as train*, or name all that you mean, as in "
      "{{train,test}}*",
      source.string(), files[0].string(), files[other - names.begin()].string());
}

void require_each_shard_once(const Path& source, const std::vector<Path>& files) {
  std::map<Path, Path> seen;
  for (const Path& file : files) {
    const Path& first = seen.emplace(without_formats(file), file).first->second;
    if (first.filename() == file.filename()) continue;  // json/a.gz and csv/a.gz may hold code
    throw InputError(
        "{}: {} and {} are one shard in two formats, by their names, so it would be read twice; "
        "choose one format with a glob such as *{}, or rename one if they differ",
        source.string(), first.string(), file.string(), file.extension().string());
  }
}

}  // namespace twinstep

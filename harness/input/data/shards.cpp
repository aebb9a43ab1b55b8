#include "harness/input/data/shards.h"

#include "harness/input/data/record.h"
#include "harness/io/errors.h"
#include "harness/io/json.h"

#include <fmt/ranges.h>
#include <glob.h>

#include <algorithm>
#include <cstring>
#include <regex>
#include <set>

namespace twinstep {
namespace {

namespace fs = std::filesystem;

// What lies beside the shards in a data set's folder. Any other file is read, so that no shard is
// passed over for its name.
bool describes_shards(const Path& file) {
  constexpr std::array kNames{".*",   "_*",     "README*", "LICEN[CS]E*",       "*.md",
                              "*.py", "*.y*ml", "*.toml",  "dataset_info*.json"};
  return std::ranges::any_of(kNames,
                             [&](const char* name) { return glob_matches(name, file.filename()); });
}

std::vector<Path> in_order(std::vector<Path> files) {
  std::ranges::sort(
      files, [](const Path& a, const Path& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  return files;
}

std::vector<Path> matches_of(const Path& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  const std::vector<Path> files(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  if (files.empty()) throw InputError("{}: no file matches; check the pattern", pattern.string());
  return in_order(files);
}

// The hub keeps a data set's splits side by side, and the test split is not for training.
void require_one_split(const Path& folder, const std::vector<Path>& files) {
  const std::regex word(R"((?:^|[-_./])(train|test|valid|validation|val|dev|eval)(?:$|[-_./0-9]))");
  std::set<std::string> splits;
  for (const Path& file : files) {
    const std::string name = lower_case(file.lexically_relative(folder));
    std::smatch match;
    splits.insert(std::regex_search(name, match, word) ? match[1].str() : "train");
  }
  if (splits.size() < 2) return;
  throw InputError("{}: holds the splits {}; choose one with a glob, such as {}", folder.string(),
                   fmt::join(splits, ", "), (files[0].parent_path() / "train*").string());
}

std::vector<Path> files_in(const Path& folder) {
  std::vector<Path> files;
  for (fs::recursive_directory_iterator each(folder,
                                             fs::directory_options::follow_directory_symlink);
       each != end(each); ++each) {
    if (describes_shards(each->path())) {
      each.disable_recursion_pending();
    } else if (!each->is_directory()) {
      files.push_back(each->path());
    }
  }
  if (files.empty()) throw InputError("{}: the folder holds no data file", folder.string());
  files = in_order(std::move(files));
  require_one_split(folder, files);
  return files;
}

// As Dataset.save_to_disk lists them.
std::vector<Path> saved_files(const Path& folder) {
  const Path state = folder / "state.json";
  std::vector<Path> files;
  try {
    const Json listed = parse_json(read_text(state), state.string()).at("_data_files");
    for (const Json& file : listed)
      files.push_back(folder / file.at("filename").get<std::string>());
  } catch (const Json::exception&) {
    throw InputError("{}: lists no _data_files; save the data set again", state.string());
  }
  return files;
}

}  // namespace

bool is_glob(const Path& path) {
  std::error_code error;
  return path.string().find_first_of("*?[") != std::string::npos && !fs::exists(path, error);
}

std::vector<Path> shards_of(const Path& path) {
  if (is_glob(path)) return matches_of(path);
  if (std::error_code error; !fs::is_directory(path, error)) return {path};
  if (fs::exists(path / "dataset_dict.json")) {
    if (fs::is_directory(path / "train")) return shards_of(path / "train");
    throw InputError("{}: has no split called train; name the folder of one of its splits",
                     path.string());
  }
  return fs::exists(path / "state.json") ? saved_files(path) : files_in(path);
}

}  // namespace twinstep

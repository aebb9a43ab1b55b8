#include "harness/input/data/shards.h"

#include "harness/input/data/shard_names.h"
#include "harness/io/errors.h"
#include "harness/io/json.h"

#include <glob.h>

#include <algorithm>
#include <cstring>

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

// `source` is the folder or the glob that gave the files.
std::vector<Path> checked_and_sorted(const Path& source, std::vector<Path> files) {
  std::ranges::sort(
      files, [](const Path& a, const Path& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  files.erase(std::unique(files.begin(), files.end()), files.end());  // a glob's braces may overlap
  require_one_split(source, files);
  require_each_shard_once(source, files);
  return files;
}

std::vector<Path> matches_of(const Path& pattern) {
  glob_t found{};
  glob(pattern.c_str(), GLOB_BRACE, nullptr, &found);
  const std::vector<Path> files(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  if (files.empty()) throw InputError("{}: no file matches; check the pattern", pattern.string());
  return checked_and_sorted(pattern, files);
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
  return checked_and_sorted(folder, std::move(files));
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
  return path.string().find_first_of("*?[{") != std::string::npos && !fs::exists(path, error);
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

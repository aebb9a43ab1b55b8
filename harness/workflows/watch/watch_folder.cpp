#include "harness/workflows/watch/watch_folder.h"

#include "harness/io/errors.h"
#include "harness/io/stopwatch.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cstring>
#include <thread>

namespace twinstep {
namespace {

constexpr int64_t kMostLines = 20'000;  // in each of the two files
constexpr const char* kResultFile = "result.json";
constexpr const char* kStepsFile = "watched-steps.csv";
constexpr const char* kOlderStepsFile = "watched-steps.older.csv";

std::string cell_of(std::optional<double> value) {
  return value ? fmt::format("{:.6g}", *value) : "";
}

bool begins_as_a_result(const Path& file) {
  std::string start(64, '\0');
  std::ifstream(file).read(start.data(), std::ssize(start));
  return start.find("twinstep-result/") != std::string::npos;
}

}  // namespace

WatchFolder::WatchFolder(Path path, double patience_seconds) : path_(std::move(path)) {
  if (std::error_code error; !std::filesystem::create_directories(path_, error) && error)
    throw InputError("--out {}: {}", path_.string(), error.message());
  lock_ = Descriptor(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // A file system without locks gives another error, and is written without one.
  for (const Stopwatch waiting;
       flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
    if (waiting.seconds() >= patience_seconds)
      throw InputError("--out {}: another process is being watched there", path_.string());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

std::optional<Json> WatchFolder::read_result() const {
  const Path file = path_ / kResultFile;
  if (!std::filesystem::exists(file)) return std::nullopt;
  Json result = Json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  if (result.contains(Json::json_pointer("/scenarios/0/watch"))) return result;
  throw InputError("--out {}: its {} is not one of `watch`; name another folder", path_.string(),
                   kResultFile);
}

void WatchFolder::set_earlier_aside() const {
  const std::optional<Json> earlier = read_result();
  if (earlier && watch_of(*earlier).at("steps") == 0 && earlier->at("incidents").empty()) return;
  const auto aside = [&](int number, const char* name) {
    return path_ / fmt::format("earlier-{}.{}", number, name);
  };
  const std::array names{kStepsFile, kOlderStepsFile, kResultFile};
  int number = 1;
  while (std::ranges::any_of(names, [&](auto* each) { return exists(aside(number, each)); }))
    ++number;
  for (const char* name : names) {
    if (exists(path_ / name)) std::filesystem::rename(path_ / name, aside(number, name));
  }
}

void WatchFolder::write_result(const Json& result) const {
  const Path file = path_ / kResultFile;
  if (exists(file) && !begins_as_a_result(file))
    throw RunError("another program has written {}", file.string());
  write_atomically(file, {to_text(result), "\n"});
}

void WatchFolder::add_step(int64_t optimizer, const RunPoint& point) {
  if (lines_ == kMostLines) {
    steps_.close();
    std::filesystem::rename(path_ / kStepsFile, path_ / kOlderStepsFile);
  }
  if (!steps_.is_open()) {
    steps_.open(path_ / kStepsFile);
    steps_ << "step,optimizer,loss,rate,gradient,update,tokens\n";
    lines_ = 0;
  }
  ++lines_;
  steps_ << fmt::format("{},{},{},{},{},{},{:.0f}\n", point.step, optimizer, cell_of(point.loss),
                        cell_of(point.rate), cell_of(point.gradient), cell_of(point.update),
                        point.tokens);
  if (!steps_.flush())
    throw RunError("cannot write {}: {}", (path_ / kStepsFile).string(), std::strerror(errno));
}

const Json& watch_of(const Json& result) { return result.at("scenarios").at(0).at("watch"); }

}  // namespace twinstep

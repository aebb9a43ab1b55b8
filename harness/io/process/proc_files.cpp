#include "harness/io/process/proc_files.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

namespace twinstep {
namespace {

std::stringstream proc_file(pid_t process, const char* name) {
  std::stringstream text;
  text << std::ifstream("/proc/" + std::to_string(process) + "/" + name).rdbuf();
  return text;
}

// The fields of /proc/PID/stat from the state on. The name before them may hold anything.
std::istringstream status_of(pid_t process) {
  const std::string stat = proc_file(process, "stat").str();
  return std::istringstream(stat.substr(stat.rfind(')') + 1));
}

std::multimap<pid_t, pid_t> children_by_parent() {
  std::multimap<pid_t, pid_t> children;
  for (const std::filesystem::path& folder : std::filesystem::directory_iterator("/proc")) {
    pid_t pid = 0;
    pid_t parent = 0;
    char state = 0;
    if ((std::istringstream(folder.filename()) >> pid) && (status_of(pid) >> state >> parent))
      children.emplace(parent, pid);
  }
  return children;
}

}  // namespace

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const auto& [its_parent, child] : children_by_parent()) {
    if (its_parent == parent) children.push_back(child);
  }
  return children;
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  const auto children = children_by_parent();
  std::vector<pid_t> found{ancestor};
  for (size_t i = 0; i < found.size(); ++i) {
    const auto [begin, end] = children.equal_range(found[i]);
    for (auto child = begin; child != end; ++child) found.push_back(child->second);
  }
  found.erase(found.begin());
  return found;
}

ProcessUsage usage_of(const std::vector<pid_t>& processes) {
  constexpr int kFieldsBeforeTimes = 11;
  constexpr int kTimes = 4;  // user and system, its own and its reaped children's
  ProcessUsage usage;
  for (const pid_t pid : processes) {
    std::istringstream status = status_of(pid);
    std::string word;
    for (int i = 0; i < kFieldsBeforeTimes; ++i) status >> word;
    double number = 0;
    for (int i = 0; i < kTimes && status >> number; ++i)
      usage.processor_seconds += number / static_cast<double>(sysconf(_SC_CLK_TCK));
    std::stringstream io = proc_file(pid, "io");
    for (int i = 0; i < 2 && io >> word >> number; ++i) usage.bytes_moved += number;
  }
  return usage;
}

std::string memory_map_of(pid_t process) { return proc_file(process, "maps").str(); }

std::vector<std::string> command_of(pid_t process) {
  std::stringstream text = proc_file(process, "cmdline");
  std::vector<std::string> words;
  for (std::string word; std::getline(text, word, '\0');) words.push_back(word);
  return words;
}

}  // namespace twinstep

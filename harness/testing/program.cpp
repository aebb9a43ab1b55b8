#include "harness/testing/program.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

namespace twinstep::testing {

RunningProgram::RunningProgram(const Words& arguments, const Words& before) {
  Words words = before;
  words.emplace_back(TWINSTEP_PROGRAM);
  words.insert(words.end(), arguments.begin(), arguments.end());
  words.insert(words.end(), {"--json", scratch_.path() / "result.json"});
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const auto& [descriptor, name] : {std::pair{STDOUT_FILENO, "out"}, {STDERR_FILENO, "err"}}) {
    posix_spawn_file_actions_addopen(&actions, descriptor, (scratch_.path() / name).c_str(),
                                     O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all;  // as from a terminal, also where the tests are a background job that ignores some
  sigfillset(&all);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
  const int error = posix_spawnp(&pid_, argv[0], &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw RunError("cannot start {}: {}", words[0], std::strerror(error));
}

RunningProgram::~RunningProgram() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::vector<pid_t> RunningProgram::children() const {
  std::map<std::string, pid_t> by_name;
  for (const Path& process : std::filesystem::directory_iterator("/proc")) {
    pid_t pid = 0;
    pid_t parent = 0;
    std::string name;
    char state = 0;
    if (std::ifstream(process / "stat") >> pid >> name >> state >> parent && parent == pid_ &&
        name.starts_with("(twinstep")) {
      by_name[name] = pid;  // twinstep-rank0, twinstep-rank1, ...
    }
  }
  std::vector<pid_t> pids;
  pids.reserve(by_name.size());
  for (const auto& [name, pid] : by_name) pids.push_back(pid);
  return pids;
}

Ending RunningProgram::wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  Ending ending{.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                .out = read_text(scratch_.path() / "out"),
                .err = err_so_far()};
  const Path result = scratch_.path() / "result.json";
  if (std::filesystem::exists(result)) ending.json = parse_json(read_text(result), result);
  return ending;
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

bool is_running(pid_t pid) {
  std::string skipped;
  char state = 'Z';
  std::ifstream(fmt::format("/proc/{}/stat", pid)) >> skipped >> skipped >> state;
  return state != 'Z';
}

Words with_settings(Words arguments, const Words& assignments) {
  for (const std::string& assignment : assignments)
    arguments.insert(arguments.end(), {"--set", assignment});
  return arguments;
}

Path write_small_scenario(const Scratch& scratch, const std::string& more_tables) {
  return scratch.write("small.toml", R"(
[model]
vocab_size = 260
hidden_size = 16
intermediate_size = 24
num_hidden_layers = 2
num_attention_heads = 2

[batch]
documents = 5
micro_batch_tokens = 48
)" + more_tables);
}

}  // namespace twinstep::testing

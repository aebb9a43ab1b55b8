#include "harness/bench/peer.h"

#include "harness/contract/errors.h"
#include "reference/optimizer.h"
#include "reference/progress.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

namespace twinstep {
namespace {

constexpr auto kLongestSpin = std::chrono::milliseconds(250);  // of an OpenMP thread after its work
constexpr size_t kLongestAnswer = 1 << 16;

// Runs $1 beside a watcher that kills the whole process group when descriptor 3 closes, as it does
// however this process ends.
constexpr const char* kWatched =
    R"((read -r _; kill -KILL 0) <&3 >/dev/null 2>&1 & exec sh -c "$1" 3<&-)";
constexpr int kLifeline = 3;

// In a process group of its own, with `socket` as stdin and stdout. Returns 0 or an errno.
int spawn_shell(std::string command, int socket, int lifeline, pid_t& pid) {
  std::array<std::string, 3> words{"sh", "-c", kWatched};
  const std::array<char*, 6> argv{words[0].data(), words[1].data(), words[2].data(),
                                  words[0].data(), command.data(),  nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, socket, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, lifeline, kLifeline);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&pid, "/bin/sh", &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

Peer::Peer(std::string name, const std::string& command, const Scenario& scenario,
           const Corpus& corpus, Path model, int threads)
    : name_(std::move(name)),
      scenario_(scenario),
      corpus_(corpus),
      model_(std::move(model)),
      threads_(threads) {
  std::array<int, 2> ends{-1, -1};
  std::array<int, 2> lifeline{-1, -1};
  const bool opened = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0 &&
                      pipe2(lifeline.data(), O_CLOEXEC) == 0;
  const int error = opened ? spawn_shell(command, ends[1], lifeline[0], pid_) : errno;
  close(ends[1]);
  close(lifeline[0]);
  if (error != 0) {
    close(ends[0]);
    close(lifeline[1]);
    throw RunError("cannot start the peer {}: {}", name_, std::strerror(error));
  }
  socket_ = ends[0];
  lifeline_ = lifeline[1];
  const timeval timeout{.tv_sec = std::lround(scenario.timeout_seconds)};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket_, SOL_SOCKET, option, &timeout, sizeof timeout);
  }
}

Peer::~Peer() {
  close(socket_);
  close(lifeline_);
  kill(-pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Peer::warm_up() {
  about_ = exchange({{"model", model_},
                     {"scenario", scenario_json(scenario_)},
                     {"threads", threads_},
                     {"documents", documents_of_next_step()}});
}

StepReport Peer::step() {
  const TrainingSpec& training = scenario_.training;
  const Json answer =
      exchange({{"lr", reference::learning_rate(training.optimizer, updates_, training.steps)},
                {"documents", documents_of_next_step()}});
  steps_ += 1;
  if (answer.contains("peak_resident_bytes") && answer["peak_resident_bytes"].is_number()) {
    peak_resident_bytes_ = answer["peak_resident_bytes"].get<int64_t>();
  }
  try {
    if (answer.at("loss").is_null()) return {};
    updates_ += 1;
    return {.loss = number_from_json(answer["loss"])};
  } catch (const std::exception&) {
    throw RunError("the peer {} answered {:.80}, and a step's answer needs a loss", name_,
                   to_text(answer));
  }
}

void Peer::rest() { std::this_thread::sleep_for(kLongestSpin); }

Json Peer::documents_of_next_step() const {
  Json documents = Json::array();
  for (const Document& document :
       reference::documents_of_step(scenario_.training, corpus_, steps_ + 1)) {
    documents.push_back({{"input_ids", document.input_ids}, {"labels", document.labels}});
  }
  return documents;
}

Json Peer::exchange(const Json& request) {
  const auto moved = [&](ssize_t bytes) -> size_t {
    if (bytes > 0 || (bytes < 0 && errno == EINTR)) return std::max<ssize_t>(bytes, 0);
    if (bytes < 0 && errno == EAGAIN) {
      throw RunError("the peer {} gave no answer within zero.timeout_seconds, which is {}", name_,
                     scenario_.timeout_seconds);
    }
    throw RunError("the peer {} ended without an answer; see its messages above", name_);
  };
  const std::string line = to_text(request) + "\n";
  for (size_t sent = 0; sent < line.size();) {
    sent += moved(send(socket_, &line[sent], line.size() - sent, MSG_NOSIGNAL));
  }
  std::string text;
  while (!text.ends_with('\n') && text.size() < kLongestAnswer) {
    char next = 0;
    if (moved(recv(socket_, &next, 1, 0)) > 0) text += next;
  }
  text.pop_back();
  try {
    return parse_python_json(text, name_);
  } catch (const InputError&) {
    throw RunError("the peer {} answered \"{:.80}\", which is not JSON; send logs to stderr", name_,
                   text);
  }
}

}  // namespace twinstep

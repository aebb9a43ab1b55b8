#include "harness/ranks/child_ranks.h"

#include "harness/io/errors.h"

#include <fmt/ranges.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>

namespace twinstep {
namespace {

// A poll counts as silence for at most twice its timeout, whatever the clock says, so that a job
// that was suspended as a whole does not wake up to find its ranks stalled.
constexpr int kPollMilliseconds = 100;
constexpr double kSecondsToLoad = 60;  // before a child's first word
constexpr int kPollsAfterFailure = 10;

void require(bool succeeded) {
  if (!succeeded) throw RunError("cannot start a rank: {}", std::strerror(errno));
}

pid_t spawn_child(int rank, int size, int socket, int meeting_place) {
  std::vector<std::string> words{"twinstep", ChildRanks::kChildCommand};
  for (const int number : {rank, size, socket, meeting_place, getpid()}) {
    words.push_back(std::to_string(number));
  }
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  // Onto itself: this only keeps the descriptor open across exec.
  for (const int kept : {socket, meeting_place})
    posix_spawn_file_actions_adddup2(&actions, kept, kept);
  // Ctrl-C reaches the whole process group, and the parent decides what it means.
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGINT);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, "/proc/self/exe", &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  errno = error;
  require(error == 0);
  return pid;
}

}  // namespace

ChildRanks::ChildRanks(int size, double stall_seconds) : stall_seconds_(stall_seconds) {
  const int meeting_place = memfd_create("twinstep-rendezvous", MFD_CLOEXEC);
  require(meeting_place >= 0);
  try {
    for (int rank = 0; rank < size; ++rank) {
      std::array<int, 2> ends{};
      require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
      const SocketWire childs_end(ends[1]);
      Child& child = children_.emplace_back(Child{.wire = std::make_unique<SocketWire>(ends[0])});
      // For a rank that stalls in the middle of a message.
      const timeval limit{.tv_sec = static_cast<time_t>(std::ceil(stall_seconds))};
      for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
        setsockopt(ends[0], SOL_SOCKET, option, &limit, sizeof limit);
      }
      child.pid = spawn_child(rank, size, ends[1], meeting_place);
    }
  } catch (const RunError&) {
    close(meeting_place);
    kill_all();
    throw;
  }
  close(meeting_place);
}

ChildRanks::~ChildRanks() { kill_all(); }

void ChildRanks::kill(int rank) {
  if (children_.at(rank).pid != 0) ::kill(children_[rank].pid, SIGKILL);
}

// Ranks hold nothing that must be flushed, so this is also how a good run ends.
void ChildRanks::kill_all() {
  for (int rank = 0; rank < size(); ++rank) kill(rank);
  for (Child& child : children_) {
    while (child.pid != 0 && waitpid(child.pid, nullptr, 0) < 0 && errno == EINTR) {
    }
    child.pid = 0;
  }
}

std::vector<Message> ChildRanks::call(const Message& command) {
  for (Child& child : children_) {
    child.reply.reset();
    child.failure.clear();
    child.silent_seconds = 0;
    try {
      child.wire->send(command);
    } catch (const WireClosed& error) {
      describe_loss(child, error);
    }
  }
  const auto failed = [](const Child& child) {
    return !child.failure.empty() || (child.reply && is_error(*child.reply));
  };
  // After a failure, listen a little longer: the first to speak may be a victim, not the cause.
  int polls_left = kPollsAfterFailure;
  while (std::ranges::any_of(children_, &Child::pending) && polls_left > 0) {
    if (std::ranges::any_of(children_, failed)) --polls_left;
    listen();
  }
  if (std::ranges::any_of(children_, failed)) {
    kill_all();
    blame();
  }
  std::vector<Message> replies;
  replies.reserve(children_.size());
  for (Child& child : children_)
    replies.push_back(std::exchange(child.reply, {}).value_or(Message{}));
  return replies;
}

void ChildRanks::listen() {
  std::vector<pollfd> sockets;
  sockets.reserve(children_.size());
  for (const Child& child : children_) {
    sockets.push_back({.fd = child.pending() ? child.wire->descriptor() : -1, .events = POLLIN});
  }
  const auto before = std::chrono::steady_clock::now();
  poll(sockets.data(), sockets.size(), kPollMilliseconds);
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - before;

  for (size_t rank = 0; rank < children_.size(); ++rank) {
    Child& child = children_[rank];
    if (!child.pending()) continue;
    if (sockets[rank].revents == 0) {
      child.silent_seconds += std::min(waited.count(), 2e-3 * kPollMilliseconds);
      const double limit =
          child.heard_from ? stall_seconds_ : std::max(stall_seconds_, kSecondsToLoad);
      if (child.silent_seconds > limit)
        child.failure = fmt::format("stalled: no sign of life for {} s", limit);
      continue;
    }
    try {
      Message message = child.wire->receive();
      child.heard_from = true;
      child.silent_seconds = 0;
      if (!message.body.contains("heartbeat")) child.reply = std::move(message);
    } catch (const WireClosed& error) {
      describe_loss(child, error);
    }
  }
}

void ChildRanks::describe_loss(Child& child, const WireClosed& error) {
  child.failure = fmt::format("stalled in the middle of a message ({})", error.what());
  // A process closes its sockets a moment before it can be reaped.
  for (int attempt = 0; attempt < 200 && child.pid != 0; ++attempt) {
    if (int status = 0; waitpid(child.pid, &status, WNOHANG) == child.pid) {
      child.pid = 0;
      child.failure =
          WIFSIGNALED(status)
              ? fmt::format("died of signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)))
              : fmt::format("exited with status {}", WEXITSTATUS(status));
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
}

void ChildRanks::blame() const {
  std::vector<int> silent;
  std::optional<int> first_error;
  for (int rank = 0; rank < size(); ++rank) {
    const Child& child = children_[rank];
    if (!child.failure.empty()) throw RankFailure("rank {} {}", rank, child.failure);
    if (!child.reply) silent.push_back(rank);
    if (child.reply && is_error(*child.reply) && !first_error) first_error = rank;
  }
  for (const Child& child : children_) {
    if (child.reply) throw_if_own_error(*child.reply);
  }
  const auto error_of = [&](int rank) {
    return children_[rank].reply.value_or(Message{}).body.value("error", "");
  };
  for (int rank = 0; rank < size(); ++rank) {
    if (error_of(rank).find("Timed out") == std::string::npos) continue;
    if (!silent.empty()) {
      throw RankFailure("rank {} stalled: rank {} waited for it longer than zero.timeout_seconds",
                        fmt::join(silent, " or "), rank);
    }
    throw RankFailure(
        "the ranks hang: rank {} waited longer than zero.timeout_seconds in a "
        "collective that another never joined",
        rank);
  }
  throw RankFailure("rank {} failed: {}", first_error.value_or(0),
                    error_of(first_error.value_or(0)));
}

}  // namespace twinstep

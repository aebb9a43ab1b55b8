#include "harness/ranks/child_ranks.h"

#include "harness/io/errors.h"
#include "harness/io/process/stop_signals.h"
#include "harness/io/stopwatch.h"

#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstring>

namespace twinstep {
namespace {

constexpr int kPollMilliseconds = 100;
// A poll counts for no more than this, whatever the clock says, so that a job that was suspended
// as a whole does not wake up to find its ranks stalled.
constexpr double kLongestPollSeconds = 2e-3 * kPollMilliseconds;
constexpr double kSecondsToLoad = 60;  // before a child's first message
constexpr double kSecondsToDie = 2;    // after its socket has closed
constexpr double kSecondsToExit = 5;   // after it was told to
constexpr int kPollsAfterFailure = 10;

}  // namespace

ChildRanks::ChildRanks(const ChildRanksSpec& spec, const Path& program) : spec_(spec) {
  const Descriptor rendezvous(memfd_create("twinstep-rendezvous", MFD_CLOEXEC));
  if (rendezvous.get() < 0) throw RunError("cannot start a rank: {}", std::strerror(errno));
  for (int rank = 0; rank < spec.size; ++rank) {
    // The timeout is for a rank that stalls in the middle of a message.
    SocketPair sockets = open_socket_pair(spec.stall_seconds);
    const int socket = sockets.theirs.get();
    ChildSpec child{.name = "a rank",
                    .program = program,
                    .arguments = {"twinstep", kChildCommand},
                    .descriptors = {{socket, socket}, {rendezvous.get(), rendezvous.get()}},
                    .on_parent_death = OnParentDeath::kill_child,
                    // A signal reaches the whole process group. The parent decides what it means.
                    .blocked_signals = {SIGINT}};
    if (stop_signals_are_deferred())
      child.blocked_signals.assign(kStopSignals.begin(), kStopSignals.end());
    for (const int number : {rank, spec.size, socket, rendezvous.get()}) {
      child.arguments.push_back(std::to_string(number));
    }
    children_.push_back({.wire = SocketWire(std::move(sockets.ours)),
                         .process = std::make_unique<ChildProcess>(std::move(child))});
  }
}

ChildRanks::~ChildRanks() {
  if (!alive_) return;
  for (Child& child : children_) {
    try {
      child.wire.send({.body = {{"exit", 0}}});
    } catch (const std::exception&) {
      child.process->kill();
    }
  }
  const Stopwatch waiting;
  for (Child& child : children_) child.process->wait_for(kSecondsToExit - waiting.seconds());
}

std::vector<Message> ChildRanks::call(const Message& command) {
  statuses_.assign(size(), {});
  for (int rank = 0; rank < size(); ++rank) {
    Child& child = children_[rank];
    child.silent_seconds = child.still_seconds = 0;
    child.heartbeat = Json::object();
    try {
      child.wire.send(command);
    } catch (const WireClosed& error) {
      note_loss(rank, error);
    }
  }
  const auto any_is = [this](auto state) { return std::ranges::any_of(statuses_, state); };
  // After a failure, listen a little longer: the first to report one may not be its cause.
  for (int polls_left = kPollsAfterFailure; any_is(&RankStatus::pending) && polls_left > 0;) {
    if (any_is(&RankStatus::failed)) --polls_left;
    listen();
  }
  if (any_is(&RankStatus::failed)) {
    alive_ = false;
    for (Child& child : children_) child.process->kill();
    for (Child& child : children_) child.process->wait();
    throw_cause(statuses_);
  }
  std::vector<Message> replies;
  replies.reserve(statuses_.size());
  for (RankStatus& status : statuses_) {
    replies.push_back(std::exchange(status.reply, {}).value_or(Message{}));
  }
  return replies;
}

void ChildRanks::listen() {
  std::vector<pollfd> sockets;
  sockets.reserve(children_.size());
  for (int rank = 0; rank < size(); ++rank) {
    sockets.push_back({.fd = statuses_[rank].pending() ? children_[rank].wire.descriptor() : -1,
                       .events = POLLIN});
  }
  const Stopwatch polling;
  poll(sockets.data(), sockets.size(), kPollMilliseconds);
  const double seconds = std::min(polling.seconds(), kLongestPollSeconds);

  for (int rank = 0; rank < size(); ++rank) {
    if (!statuses_[rank].pending()) continue;
    children_[rank].silent_seconds += seconds;
    children_[rank].still_seconds += seconds;
    if (sockets[rank].revents != 0) receive_from(rank);
    if (statuses_[rank].pending()) check_limits(rank);
  }
}

void ChildRanks::receive_from(int rank) {
  Child& child = children_[rank];
  try {
    Message message = child.wire.receive();
    child.heard_from = true;
    child.silent_seconds = 0;
    if (message.body.contains("heartbeat")) {
      if (message.body.value("micro_batches", -1) != child.heartbeat.value("micro_batches", -1)) {
        child.still_seconds = 0;
      }
      child.heartbeat = std::move(message.body);
    } else {
      statuses_[rank].timed_out = is_error(message) && message.body.value("timed_out", false);
      statuses_[rank].reply = std::move(message);
    }
  } catch (const WireClosed& error) {
    note_loss(rank, error);
  }
}

void ChildRanks::check_limits(int rank) {
  const Child& child = children_[rank];
  const double longest_silence =
      child.heard_from ? spec_.stall_seconds : std::max(spec_.stall_seconds, kSecondsToLoad);
  // Longer than a collective's timeout, whose error says more.
  const double longest_stillness = spec_.timeout_seconds + spec_.stall_seconds;
  if (child.silent_seconds > longest_silence) {
    statuses_[rank].loss = fmt::format("stalled: no sign of life for {} s", longest_silence);
  } else if (child.heartbeat.contains("micro_batches") && child.still_seconds > longest_stillness) {
    statuses_[rank].stuck_seconds = longest_stillness;
  }
}

void ChildRanks::note_loss(int rank, const WireClosed& error) {
  const Child& child = children_[rank];
  RankStatus& status = statuses_[rank];
  const std::optional<ExitStatus> exit = child.process->wait_for(kSecondsToDie);
  if (!exit) {
    status.loss = fmt::format("stalled in the middle of a message ({})", error.what());
  } else if (exit->signal == SIGABRT && child.heartbeat.value("timed_out", false)) {
    status.timed_out = true;  // with NCCL, a timeout aborts the process instead of throwing
  } else if (exit->signal != 0) {
    status.loss = fmt::format("died of signal {} ({})", exit->signal, strsignal(exit->signal));
  } else {
    status.loss = fmt::format("exited with status {}", exit->code);
  }
}

}  // namespace twinstep

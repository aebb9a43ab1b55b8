#include "harness/ranks/launched_ranks.h"

#include "harness/io/errors.h"
#include "harness/io/process/stop_signals.h"

#include <ATen/ops/from_blob.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <charconv>
#include <csignal>
#include <cstring>

namespace twinstep {
namespace {

// The other ranks wait for their next command while rank 0 judges, which may take any time.
constexpr auto kControlTimeout = std::chrono::hours(24 * 7);

class GlooWire final : public Wire {
 public:
  GlooWire(c10d::Backend& group, int peer) : group_(group), peer_(peer) {}

 private:
  static std::vector<at::Tensor> as_tensors(std::span<const char> bytes) {
    return {at::from_blob(const_cast<char*>(bytes.data()), {std::ssize(bytes)}, at::kByte)};
  }

  void transfer(std::span<const char> bytes, decltype(&c10d::Backend::send) operation) {
    try {
      auto tensors = as_tensors(bytes);
      (group_.*operation)(tensors, peer_, /*tag=*/0)->wait();
    } catch (const std::exception& error) {
      throw WireClosed(message_of(error));
    }
  }

  void write(std::span<const char> bytes) override { transfer(bytes, &c10d::Backend::send); }
  void read(std::span<char> bytes) override { transfer(bytes, &c10d::Backend::recv); }

  c10d::Backend& group_;
  int peer_;
};

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? std::optional<std::string>(value) : std::nullopt;
}

int number_in(const char* name, int low, int high, int fallback = 0) {
  const auto text = variable(name);
  if (!text) return fallback;
  int number = 0;
  const char* end = text->data() + text->size();
  const auto parsed = std::from_chars(text->data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end || number < low || number > high) {
    throw InputError("the environment variable {} is \"{}\"; it must be a number from {} to {}",
                     name, *text, low, high);
  }
  return number;
}

// TCPStore on its own would listen on every interface.
int listen_on_loopback(uint16_t port) {
  const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (bind(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(descriptor, SOMAXCONN) != 0) {
    throw RunError("cannot listen on MASTER_PORT {}: {}", port, std::strerror(errno));
  }
  return descriptor;
}

}  // namespace

std::unique_ptr<LaunchedRanks> LaunchedRanks::from_environment(Watchdog::GiveUp give_up) {
  const auto master = variable("MASTER_ADDR");
  if (!master || !variable("MASTER_PORT") || !variable("RANK") || !variable("WORLD_SIZE"))
    return nullptr;
  const int size = number_in("WORLD_SIZE", 1, 1 << 20);
  const int rank = number_in("RANK", 0, size - 1);
  const bool loopback = master == "localhost" || master == "127.0.0.1";

  c10d::TCPStoreOptions options;
  options.port = number_in("MASTER_PORT", 1, UINT16_MAX);
  // With this variable set, torchrun itself serves the store.
  options.isServer = rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  if (options.isServer && loopback) options.masterListenFd = listen_on_loopback(options.port);
  const auto store = c10::make_intrusive<c10d::PrefixStore>(
      "twinstep/" + variable("TORCHELASTIC_RESTART_COUNT").value_or("0"),
      c10::make_intrusive<c10d::TCPStore>(loopback ? "127.0.0.1" : *master, options));

  const int local_rank = number_in("LOCAL_RANK", 0, size - 1, rank);
  return std::make_unique<LaunchedRanks>(
      Placement{.rendezvous = {.store = store, .rank = rank, .size = size, .loopback = loopback},
                .local_rank = local_rank,
                .local_size = number_in("LOCAL_WORLD_SIZE", 1, size, loopback ? size : 1)},
      std::move(give_up));
}

LaunchedRanks::LaunchedRanks(const Placement& placement, Watchdog::GiveUp give_up)
    : rank_(placement.rendezvous.rank),
      size_(placement.rendezvous.size),
      server_(placement),
      watchdog_(placement.rendezvous, std::move(give_up)) {
  optimized::Rendezvous rendezvous = placement.rendezvous;
  rendezvous.store = c10::make_intrusive<c10d::PrefixStore>("control", rendezvous.store);
  control_ = optimized::connect_gloo(rendezvous);
  control_->setTimeout(kControlTimeout);
}

LaunchedRanks::~LaunchedRanks() = default;

Message LaunchedRanks::serve(const Message& command) {
  if (command.body.contains("scenario")) {
    watchdog_.set_stall_seconds(command.body["scenario"]["zero"]["stall_seconds"]);
  }
  return server_.handle(command);
}

std::vector<Message> LaunchedRanks::call(const Message& command) {
  if (broken_) throw RankFailure("the launcher's ranks were lost earlier in this run");
  broken_ = true;
  std::vector<Message> replies;
  int peer = 1;
  try {
    for (; peer < size_; ++peer) GlooWire(*control_, peer).send(command);
    replies.push_back(serve(command));
    // After an error the others may be stuck in a collective, so none is waited for.
    for (peer = 1; peer < size_ && !is_error(replies.back()); ++peer) {
      replies.push_back(GlooWire(*control_, peer).receive());
    }
  } catch (const WireClosed& error) {
    throw RankFailure(
        "{}", watchdog_.loss().value_or(fmt::format("rank {} is gone: {}", peer, error.what())));
  }
  const Message& last = replies.back();
  if (!is_error(last)) {
    broken_ = false;
    return replies;
  }
  throw_if_own_error(last);
  if (const auto loss = watchdog_.loss()) throw RankFailure("{}", *loss);
  throw RankFailure("rank {} failed: {}", replies.size() - 1,
                    last.body["error"].get<std::string>());
}

void LaunchedRanks::dismiss(int exit_code) {
  watchdog_.disarm();
  // After a failed call the others may not be listening. They exit when our connections close.
  for (int peer = 1; peer < size_ && !broken_; ++peer) {
    try {
      GlooWire wire(*control_, peer);
      wire.send({{{"exit", exit_code}}});
      wire.receive();
    } catch (const WireClosed&) {
      continue;  // it has left already
    }
  }
}

int LaunchedRanks::follow() {
  // Rank 0 decides what Ctrl-C means.
  if (!stop_signals_are_deferred()) std::signal(SIGINT, SIG_IGN);
  GlooWire leader(*control_, 0);
  try {
    while (true) {
      const Message command = leader.receive();
      if (command.body.contains("exit")) {
        leader.send({});
        return command.body["exit"];
      }
      const Message reply = serve(command);
      // Rank 0 may be blocked in a collective with this rank, and cannot read a reply there.
      // Exiting makes that collective fail.
      throw_if_own_error(reply);
      leader.send(reply);
    }
  } catch (const WireClosed&) {
    throw RankFailure("rank 0 is gone, so rank {} stops", rank_);
  }
}

}  // namespace twinstep

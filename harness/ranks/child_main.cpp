#include "harness/ranks/child_ranks.h"
#include "harness/ranks/rank_server.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>

namespace twinstep {
namespace {

constexpr auto kHeartbeat = std::chrono::milliseconds(250);

}  // namespace

// Never returns normally: the parent kills its children, and so does its death.
int serve_as_child(const std::vector<std::string>& arguments) {
  const int rank = std::stoi(arguments.at(0));
  const int size = std::stoi(arguments.at(1));
  SocketWire wire(std::stoi(arguments.at(2)));
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != std::stoi(arguments.at(4))) return 1;  // it died before we could ask for that
  prctl(PR_SET_NAME, fmt::format("twinstep-rank{}", rank).c_str());

  const auto store = c10::make_intrusive<c10d::FileStore>("/proc/self/fd/" + arguments.at(3), size);
  RankServer server({.rendezvous = {store, rank, size}, .local_rank = rank, .local_size = size});

  std::mutex sending;
  std::atomic<bool> busy = false;
  const auto until_the_parent_is_gone = [](const auto& body) {
    try {
      while (true) body();
    } catch (const WireClosed&) {
      std::_Exit(1);
    }
  };
  std::thread([&] {
    until_the_parent_is_gone([&] {
      std::this_thread::sleep_for(kHeartbeat);
      const std::scoped_lock lock(sending);
      if (busy) wire.send({{{"heartbeat", true}}});
    });
  }).detach();
  until_the_parent_is_gone([&] {
    const Message command = wire.receive();
    busy = true;
    const Message reply = server.handle(command);
    const std::scoped_lock lock(sending);
    busy = false;
    wire.send(reply);
  });
  return 1;
}

}  // namespace twinstep

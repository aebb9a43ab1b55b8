#include "harness/ranks/child_ranks.h"
#include "harness/ranks/rank_server.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace twinstep {

void serve_as_child(const std::vector<std::string>& arguments) {
  const int rank = std::stoi(arguments.at(0));
  const int size = std::stoi(arguments.at(1));
  SocketWire wire(Descriptor(std::stoi(arguments.at(2))));
  prctl(PR_SET_NAME, fmt::format("twinstep-rank{}", rank).c_str());

  const auto store = c10::make_intrusive<c10d::FileStore>("/proc/self/fd/" + arguments.at(3), size);
  RankServer server({.rendezvous = {.store = store, .rank = rank, .size = size},
                     .local_rank = rank,
                     .local_size = size});

  std::mutex sending;
  std::atomic<bool> busy = false;
  const auto repeat_while_parent_lives = [](const auto& body) {
    try {
      while (true) body();
    } catch (const WireClosed&) {
      std::_Exit(EXIT_FAILURE);
    }
  };
  std::thread([&] {
    repeat_while_parent_lives([&] {
      std::this_thread::sleep_for(kHeartbeatInterval);
      const std::scoped_lock lock(sending);
      if (busy) wire.send(server.heartbeat());
    });
  }).detach();
  repeat_while_parent_lives([&] {
    const Message command = wire.receive();
    // Without destructors: that of a process group may wait for peers that have left.
    if (command.body.contains("exit")) std::quick_exit(command.body["exit"].get<int>());
    busy = true;
    const Message reply = server.handle(command);
    const std::scoped_lock lock(sending);
    busy = false;
    wire.send(reply);
  });
  std::abort();  // the loop above ends only with the process
}

}  // namespace twinstep

#include "harness/ranks/watchdog.h"

#include "harness/io/stopwatch.h"
#include "harness/ranks/message.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <thread>

namespace twinstep {
namespace {

constexpr auto kMoment = std::chrono::seconds(1);

}  // namespace

Watchdog::Watchdog(optimized::Rendezvous rendezvous, GiveUp give_up) {
  if (rendezvous.size == 1) return;
  rendezvous.store = c10::make_intrusive<c10d::PrefixStore>("watchdog", rendezvous.store);
  peers_ = optimized::connect_gloo(rendezvous);
  std::thread([this, give_up = std::move(give_up)] {
    found_.set_value(watch());
    std::this_thread::sleep_for(2 * kMoment);
    if (armed_) give_up(loss_.get());
  }).detach();
}

Watchdog::~Watchdog() = default;

std::optional<std::string> Watchdog::loss() const {
  if (loss_.wait_for(kMoment) != std::future_status::ready) return std::nullopt;
  return loss_.get();
}

std::string Watchdog::watch() {
  const bool leads = peers_->getRank() == 0;
  std::vector<at::Tensor> beat{at::zeros({1})};
  while (true) {
    std::this_thread::sleep_for(kHeartbeatInterval);
    for (int peer = leads ? 1 : 0; peer < (leads ? peers_->getSize() : 1); ++peer) {
      // The others wait longer, since rank 0 does not answer while it waits for a stalled one.
      const double limit = (leads ? 1 : 3) * stall_seconds_;
      const std::chrono::milliseconds timeout(std::llround(1000 * limit));
      const Stopwatch waiting;
      try {
        if (leads) peers_->recv(beat, peer, 0)->wait(timeout);
        peers_->send(beat, peer, 0)->wait(timeout);
        if (!leads) peers_->recv(beat, peer, 0)->wait(timeout);
      } catch (const std::exception&) {
        if (waiting.seconds() < limit)
          return fmt::format("rank {} died: its connection closed", peer);
        return fmt::format("rank {} stalled: no sign of life for {} s", peer, limit);
      }
    }
  }
}

}  // namespace twinstep

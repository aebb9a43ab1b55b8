#include "harness/ranks/rank_status.h"

#include "harness/io/errors.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace twinstep {

void throw_cause(const std::vector<RankStatus>& ranks) {
  std::vector<size_t> silent;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (!ranks[rank].loss.empty()) throw RankFailure("rank {} {}", rank, ranks[rank].loss);
    if (!ranks[rank].reply && !ranks[rank].timed_out) silent.push_back(rank);
  }
  for (const RankStatus& status : ranks) {
    if (status.reply) throw_if_own_error(*status.reply);
  }
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (!ranks[rank].timed_out) continue;
    if (!silent.empty()) {
      throw RankFailure("rank {} stalled: rank {} waited for it longer than zero.timeout_seconds",
                        fmt::join(silent, " or "), rank);
    }
    throw RankFailure(
        "the ranks hang: rank {} waited longer than zero.timeout_seconds in a "
        "collective that another never joined",
        rank);
  }
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const std::optional<double>& seconds = ranks[rank].stuck_seconds;
    if (!seconds) continue;
    // Among several, it may stand still in a collective that its library never times out.
    throw RankFailure(
        "{}rank {} stalled: its step stood still for {} s, which is zero.timeout_seconds plus "
        "zero.stall_seconds",
        ranks.size() > 1 ? "the ranks hang: " : "", rank, *seconds);
  }
  const size_t rank = std::ranges::find_if(ranks, &RankStatus::has_error) - ranks.begin();
  throw RankFailure("rank {} failed: {}", rank,
                    ranks.at(rank).reply.value_or(Message{}).body.value("error", ""));
}

}  // namespace twinstep

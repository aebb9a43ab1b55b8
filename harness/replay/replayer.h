#pragma once

#include "harness/spec/step_record.h"

namespace twinstep {

/// The links of a step that can be computed again.
enum class Link : uint8_t { gradient, update };

/// How many samples of the noise a replayer gives.
struct Samples {
  size_t at_hand = 0;    // which count whatever the verdict
  size_t most = 0;       // while something fails
  size_t near_miss = 0;  // while it fails narrowly
};

/// Computes a link of one step again, from the subject's own inputs to it. It knows no allowance:
/// the judge asks for as many runs as its verdict needs.
class Replayer {
 public:
  virtual ~Replayer() = default;

  /// Run 0 is the truth, in fp64. Each later one is at the subject's precision, and rounds in other
  /// places. An update's tensors are its changes to the weights.
  virtual PlainRun replay(Link link, size_t run) = 0;
  /// All zero if it cannot replay that link.
  virtual Samples samples(Link link) const = 0;
};

/// Answers from runs that were made earlier: by the recorder, a base script or the user's own code.
class StoredReplayer : public Replayer {
 public:
  explicit StoredReplayer(std::vector<PlainRun> gradients, std::vector<PlainRun> updates = {})
      : runs_{std::move(gradients), std::move(updates)} {}

  PlainRun replay(Link link, size_t run) override { return runs_of(link).at(run); }
  Samples samples(Link link) const override {
    const size_t count = std::max<size_t>(runs_of(link).size(), 1) - 1;
    return {count, count, count};
  }

 private:
  const std::vector<PlainRun>& runs_of(Link link) const {
    return runs_.at(static_cast<size_t>(link));
  }

  std::array<std::vector<PlainRun>, 2> runs_;
};

}  // namespace twinstep

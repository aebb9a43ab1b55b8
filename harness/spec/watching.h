#pragma once

// What a watched run tells of each step, and what is made of that (docs/guides/watch-a-run.md).

#include "harness/spec/cause.h"

#include <string>
#include <vector>

namespace twinstep {

/// Of the tensor that changed most while no optimizer stepped.
struct Shift {
  std::string what;     // such as "exp_avg_sq of head.weight"
  double relative = 0;  // to its size before
};

struct SettingChange {
  std::string name;
  double before = 0;
  double after = 0;
};

/// Taken just before an optimizer's update, over all ranks.
struct StepReading {
  int64_t optimizer = 0;
  int64_t step = 0;
  bool skipped = false;  // by a loss scale
  std::optional<double> loss;
  double tokens = 0;  // or examples, where they are no text
  double gradient = 0;
  std::optional<double> last_update;  // the norm of what its last step added to the weights
  std::vector<double> rates;          // of its groups
  double declared_rate = 0;           // the highest that it was made with

  Shift weights;
  Shift state;
  std::vector<SettingChange> settings;
  bool stale = false;  // backward began on a gradient that was not zero
  bool replicas_agree = false;

  std::string loudest_tensor;           // whose gradient grew most,
  double loudest_share = 0;             // by this share of the squared norm
  std::optional<int64_t> loudest_rank;  // by its loss
};

/// A step's passes, run again before its update.
struct Repetition {
  std::string obstacle;  // to comparing the gradients
  double factor = 1;     // that takes the second gradient nearest to the first
  double residual = 0;   // what is then left, relative to the first
  double roundoff = 0;
  std::string tensor;  // that holds most of it

  std::string origin;  // of a value that is not finite, in words
  std::optional<std::string> module;
  std::string site;
  std::optional<int64_t> example;  // that holds it, or else that pulls hardest
  int64_t micro_batch = 0;
  std::optional<int64_t> rank;
  double pull = 0;  // that example's gradient over the root sum of squares of the others'
};

struct Incident {
  int64_t step = 0;
  Cause cause = Cause::loss_jump;
  std::vector<std::string> findings;  // what moved first comes first
  std::optional<std::string> module;
  std::optional<int64_t> example;
  std::string site;
  std::optional<bool> computed_rightly;
};

}  // namespace twinstep

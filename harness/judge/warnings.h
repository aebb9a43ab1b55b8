#pragma once

#include "harness/spec/step_record.h"

namespace twinstep {

/// Watches the steps for what is legal, yet very likely a mistake.
class Warnings {
 public:
  /// A step that began from `weights`, and updated them by `optimizer` unless its groups differ.
  void see_update(const StepRecord& record, const TensorMap& weights,
                  const OptimizerSpec& optimizer);
  /// A gradient that passed, beside the true one.
  void see_gradient(const TensorMap& gradient, const TensorMap& truth, Precision precision);
  void add(const Warning& warning);
  /// A failure has ended the judging, perhaps before some optimizer's turn.
  void cut_short() { cut_short_ = true; }

  std::vector<Warning> all() const;

 private:
  struct History {
    bool had_turn = false;
    bool got_gradient = false;
    bool should_move = false;
    bool moved = false;
    bool narrow = false;  // its weights have 16 bits
  };

  std::map<std::string, History> tensors_;
  std::vector<Warning> warnings_;
  bool cut_short_ = false;
};

}  // namespace twinstep

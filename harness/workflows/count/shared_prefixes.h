#pragma once

#include "optimized/packing/prefixes.h"

#include <functional>

namespace twinstep {

/// Cuts a stream of documents into steps, and finds what each repeats of another in its step.
class SharedPrefixes {
 public:
  /// `on_prefix` gets the length of each repeated beginning.
  SharedPrefixes(int64_t documents_per_step, std::function<void(int64_t)> on_prefix)
      : documents_per_step_(documents_per_step), on_prefix_(std::move(on_prefix)) {}

  void add(const Document& document) {
    step_.push_back({.input_ids = document.input_ids});
    if (std::ssize(step_) == documents_per_step_) end_step();
  }

  void end_step() {
    for (const optimized::Leaf& leaf : optimized::in_tree_order(step_)) on_prefix_(leaf.shared);
    step_.clear();
  }

 private:
  int64_t documents_per_step_;
  std::function<void(int64_t)> on_prefix_;
  std::vector<Document> step_;
};

}  // namespace twinstep

#pragma once

// What the recorder has read from the operators of a loop: how it weighs the terms of its loss, and
// what it does to the gradient after backward.

#include "harness/io/enum_names.h"

#include <cstdint>
#include <map>
#include <vector>

namespace twinstep {

/// `of_means` is a function of means, such as the root of one. Of `other`, nothing is known.
enum class Reduction : uint8_t { mean, sum, of_means, other };
constexpr auto names_of(Reduction) { return names("mean", "sum", "of_means", "other"); }

/// A place where the graph of one backward pass first becomes a scalar.
struct LossTerm {
  std::string place;  // the same for this term in every micro-batch, on every rank
  std::string name;   // of its operator
  int64_t rank = 0;
  Reduction reduction = Reduction::other;
  double weight = 0;  // of each of its elements, in that rank's gradient
  double count = 0;   // of the elements that are not masked
  /// What else a loop may divide by, such as "rows" or "tokens".
  std::map<std::string, double> other_counts;
  double stated_count = 0;  // of the whole step, by the argument `num_items_in_batch`
  double per_example = 1;   // elements, where no mask is seen
  int64_t examples = 0;     // in the micro-batch
  // The scalars on the way from the reduction to the loss.
  std::vector<double> factors;
  std::vector<double> divisors;
  bool computed = false;  // one of them is a tensor, and no count
  bool alone = false;     // the loss has no other term
  bool kept = false;      // its weight is unequal, and the truth has it too, since that is accepted
  int64_t lost = 0;       // passes from the same line that never reached the gradient
  double roundoff = 0;
};

enum class ChangeKind : uint8_t {
  constant,   // a factor that cannot have come from the gradient
  cut,        // a factor that Python computed, after it had read a norm
  clipping,   // a factor that came from a norm, or a limit on the values
  other,      // any other operators
  unscaling,  // by a GradScaler
  unseen,     // by code that calls no operator
};
constexpr auto names_of(ChangeKind) {
  return names("constant", "cut", "clipping", "other", "unscaling", "unseen");
}

/// Of some tensors' gradients, by the trainer's own code.
struct GradientChange {
  ChangeKind kind = ChangeKind::unseen;
  std::vector<std::string> parameters;
  double factor = 1;            // of a constant or a cut
  bool after_clipping = false;  // by a function of PyTorch
  bool may_divide = false;      // as well, where no operators were recorded
};

}  // namespace twinstep

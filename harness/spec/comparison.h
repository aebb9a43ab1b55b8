#pragma once

#include "harness/io/enum_names.h"
#include "harness/spec/cause.h"

#include <cstdint>
#include <optional>
#include <vector>

namespace twinstep {

/// In the order in which they are judged.
enum class Stage : uint8_t {
  start,
  data,
  loss,
  gradient,
  grad_norm,
  update,
  counters,
  state,
  crash
};
constexpr auto names_of(Stage) {
  return names("start", "data", "loss", "gradient", "grad_norm", "update", "counters", "state",
               "crash");
}

enum class Direction : uint8_t { forward, backward };
constexpr auto names_of(Direction) { return names("forward", "backward"); }

/// A place inside the model.
struct ModulePass {
  std::string name;  // in named_modules(), where the model itself is ""
  Direction direction = Direction::forward;

  friend auto operator<=>(const ModulePass&, const ModulePass&) = default;
};

struct Element {
  int64_t index = 0;  // in the flattened tensor
  double expected = 0;
  double actual = 0;
};

/// One measured distance from the truth, against what rounding can explain.
struct Comparison {
  Stage stage = Stage::start;
  std::string tensor;    // empty for a scalar
  std::string quantity;  // what was compared, such as "direction" or "tokens"
  double error = 0;
  double allowed = 0;  // 0: it must be exact
  double size = 0;     // of the true value, in the same unit
  std::string hint;
  std::optional<ModulePass> module;  // that was judged on its own inputs
  std::string tokens;                // at which it is wrong, in words
  std::optional<double> storable;    // the part of an update's `size` that 16-bit weights can take
  bool lacks_truth = false;          // the truth or its noise is not finite, so this says nothing
  std::optional<Cause> cause;
  std::string site;                  // the line of code that did it, as FILE:LINE
  std::vector<std::string> simpler;  // what this run could do without, such as "one rank"
  std::vector<Element> excerpt;      // of a failure: where it is furthest off

  /// False for NaN.
  bool passes() const { return error <= allowed; }
  /// Error over allowance: above 1 is a failure.
  double ratio() const;
  /// The allowance is so near the value's own size that a pass says little.
  bool undecided() const { return size > 0 && 2 * allowed >= size; }
  /// A value of zero, or of twice the true one, would have failed.
  bool decisive() const { return size > 2 * allowed; }
};

/// The failure of a value that cannot be compared: it is missing, or not finite.
Comparison unusable(Stage stage, std::string quantity, std::string why, std::string tensor = "");

using Comparisons = std::vector<Comparison>;

/// Where the size or the allowance is not finite, the oracle has failed and not the subject. Such a
/// comparison then passes, and `lacks_truth`.
Comparisons where_truth_is_finite(Comparisons comparisons);

bool all_pass(const Comparisons& comparisons);
/// Gives the hint, and its cause, to those that fail.
void add_hint(Comparisons& comparisons, const std::string& hint,
              std::optional<Cause> cause = std::nullopt);

/// The failure that tells most: the first module's, or else the worst tensor's, or else the worst.
/// Where all pass, the closest. Null if there is none.
const Comparison* most_telling(const Comparisons& comparisons);

/// The one with the largest ratio; null if there is none.
const Comparison* worst_of(const Comparisons& comparisons);

}  // namespace twinstep

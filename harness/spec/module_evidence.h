#pragma once

// What taps have measured inside a model (docs/how-it-works.md). A model's activations are too
// large to keep, so their distances are taken where they arise, and the judge decides from those.

#include "harness/io/tensor_map.h"
#include "harness/spec/comparison.h"

namespace twinstep {

/// What a module's result was held against.
enum class Method : uint8_t { plain_code, choice, finite_differences, first_pass };
constexpr auto names_of(Method) {
  return names("plain_code", "choice", "finite_differences", "first_pass");
}

/// The rows of ModuleMeasure::tokens.
enum class TokenRow : uint8_t { error, noise, size, position, length };
inline constexpr int64_t kTokenRows = 5;

/// One result of one module, computed from the subject's own inputs to it.
struct ModuleMeasure {
  std::optional<std::string> module;  // unset for what is outside the model, as the loss may be
  Direction direction = Direction::forward;
  Method method = Method::plain_code;
  std::string quantity;
  std::string tensor;           // the parameter, if this is its gradient
  std::optional<int64_t> rank;  // that ran it, where several were judged
  std::string site;             // of its code, as FILE:LINE
  bool decides = true;          // else it only says where a model that fails as a whole is wrong

  double error = 0;     // the subject's distance from the truth,
  double noise = 0;     // that of plain code at the subject's precision,
  double size = 0;      // and the truth's norm
  double roundoff = 0;  // of the format that it was computed in
  // The same two along the truth, relatively.
  double scale_error = 0;
  double scale_noise = 0;
  // The first three again, from a plain model whose modules were not given the subject's inputs.
  // They are measured only where several results are far off, and are zero elsewhere.
  double free_error = 0;
  double free_noise = 0;
  double free_size = 0;
  /// [kTokenRows, tokens] in fp64, in the batch's order: the three distances of each token, its
  /// position in its document, and that document's length. Undefined for a parameter.
  at::Tensor tokens;
};

/// How far a step is from something that holds whatever its author meant.
struct Law {
  Cause cause = Cause::not_finite;
  Stage stage = Stage::loss;
  std::optional<ModulePass> module;
  std::string tensor;
  std::string quantity;
  std::string hint;  // if it is broken
  std::string site;
  double error = 0;
  double noise = 0;
  double size = 0;
};

/// `count` targets, documents or pairs, each of which had `weight` in the loss.
struct LossWeight {
  double weight = 0;
  int64_t count = 0;
  double doubt = 0;  // relative, from roundings that are independent of the other weights',
  double bias = 0;   // and from those that may not be
};

/// The way from the modules to the step's gradient, which 16 bits need not blur.
struct SumEvidence {
  /// Read from the gradient at the model's output. Empty if they could not be.
  std::vector<LossWeight> weights;
  /// What backward gave at those weights, over all passes and ranks; empty if that is the gradient.
  TensorMap sum;
  std::map<std::string, double> rounding;  // how far each tensor may rightly be from its sum
};

}  // namespace twinstep

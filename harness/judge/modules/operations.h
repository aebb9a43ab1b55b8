#pragma once

// What should lie between two taps of our trainer, and which module of transformers that is.

#include "harness/judge/modules/part_meter.h"
#include "reference/model.h"

namespace twinstep {

/// Columns of a matrix that are judged together.
struct Columns {
  std::optional<std::string> module;
  std::string quantity;
  int64_t begin = 0;
  int64_t end = INT64_MAX;

  at::Tensor of(const at::Tensor& matrix) const { return matrix.slice(1, begin, end); }
};

struct Operation {
  std::optional<std::string> module;
  std::optional<Point> in;  // the embeddings have none
  Point out = Point::output;
  std::function<at::Tensor(reference::Model&, const at::Tensor&)> apply;
  std::vector<Columns> outputs{{.module = module, .quantity = "output"}};
  std::vector<Columns> inputs{{.module = module, .quantity = "input's gradient"}};
  /// The gradient that was in the stream before this operation added its own.
  std::optional<Point> beside;
  bool attends = false;   // a fused kernel rounds in other places
  bool has_bias = false;  // its product may be rounded before that is added
  bool is_late = false;   // it comes after its block's attention
  bool is_loss = false;   // it gives each target's loss, which is not tapped
};

/// In the order of the forward pass. They refer to their arguments. `late` is the part as it is
/// after attention.
std::vector<Operation> operations_of(const TrainingSpec& spec, const TappedPart& part,
                                     const TappedPart& late);

/// "a.b" of "a.b.c".
std::string parent_of(const std::string& name);

}  // namespace twinstep

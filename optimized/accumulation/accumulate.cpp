#include "optimized/accumulation/accumulate.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

double accumulate(GradientReducer& gradients, size_t count, const ForwardBackward& run) {
  in_span("optimizer", [&] { gradients.begin_step(); });
  at::Tensor loss;  // stays on the device, so that no micro-batch waits to read it
  for (size_t i = 0; i < count; ++i) {
    gradients.begin_micro_batch(/*last=*/i + 1 == count);
    const at::Tensor term = run(i);
    in_span("reduce", [&] { gradients.end_micro_batch(); });
    if (term.defined()) loss = loss.defined() ? loss.add(term) : term;
  }
  in_span("reduce", [&] { gradients.end_step(); });
  return loss.defined() ? loss.item<double>() : 0;
}

}  // namespace twinstep::optimized

#include "harness/result/advice.h"

#include <fmt/format.h>

namespace twinstep {

const char* flags_that_define(TrainerPart part) {
  if (part == TrainerPart::model) return "--reference or --base";
  return part == TrainerPart::objective ? "--loss or --base" : "--base";
}

std::string what_to_try_next(const Comparison& failure) {
  if (const auto& module = failure.module) {
    const std::string name = module->name.empty() ? "the model" : module->name;
    if (failure.cause == Cause::recomputed_differently) {
      return "turn checkpointing or caching off; if that passes, look for a random state or a "
             "buffer that it does not restore, and at which gradient each pass is handed";
    }
    return fmt::format(
        "read the {} code of {} itself, since its inputs were taken as they came, and put its "
        "plain version back to see that nothing else fails",
        name_of(module->direction), name);
  }
  if (failure.cause == Cause::micro_batch_lost)
    return "call backward on every micro-batch, and zero_grad only between updates";
  if (failure.cause == Cause::labels_counted_before_shift)
    return "count the labels after their shift, which drops each row's first";
  if (failure.cause && *failure.cause <= Cause::scaled_after_backward) {
    return "sum each micro-batch's terms, and divide once, by their number in the whole step on "
           "all ranks";
  }
  if (failure.cause == Cause::clipped_before_unscaling)
    return "call the scaler's unscale_ before clipping";
  switch (failure.stage) {
    case Stage::start:
      return "look at what sets the weights and the optimizer's state between steps, and at what a "
             "checkpoint restores";
    case Stage::data:
      return "print this step's documents and labels, and look at the sampler, the packing and the "
             "masks";
    case Stage::loss:
    case Stage::gradient:
      return "run with one rank, one micro-batch and no packing, in fp32, and put those back one "
             "at a time";
    case Stage::grad_norm:
      return "look at which tensors and ranks the norm is taken over, and whether before or after "
             "the gradient is divided";
    case Stage::update:
      return "the update was judged from the gradient as it came, so look at clipping, the "
             "parameter groups and the optimizer's settings";
    case Stage::counters:
      return "look at how often the schedule and the counters advance, above all on skipped steps "
             "and after a resume";
    case Stage::state:
      return "look at the copy from the master weights, and at what may run before it has ended";
    case Stage::crash:
      break;
  }
  return "";
}

}  // namespace twinstep

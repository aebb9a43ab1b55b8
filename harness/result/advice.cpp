#include "harness/result/advice.h"

#include <fmt/ranges.h>

namespace twinstep {

const char* flags_that_define(TrainerPart part) {
  if (part == TrainerPart::model) return "--reference or --base";
  return part == TrainerPart::objective ? "--loss or --base" : "--base";
}

namespace {

const char* advice_for(Cause cause) {
  using enum Cause;
  switch (cause) {
    case micro_batch_lost:
      return "call backward on every micro-batch, and zero_grad only between updates";
    case labels_counted_before_shift:
      return "count the labels after their shift, which drops each row's first";
    case mean_of_means:
    case unequal_weights:
    case not_divided:
    case divided_twice:
    case miscounted:
    case scaled_after_backward:
      return "sum each micro-batch's terms, and divide once, by their number in the whole step on "
             "all ranks";
    case stale_gradient:
      return "call zero_grad once between an update and the next backward";
    case no_gradient:
      return "look for a detach, a no_grad or a reentrant checkpoint between it and the loss";
    case replicas_differ:
      return "call the model through its wrapper, end no_sync before the last backward, and give "
             "every rank the same settings";
    case recomputed_differently:
      return "turn checkpointing or caching off; if that passes, look for a random state or a "
             "buffer that it does not restore, and at which gradient each pass is handed";
    case clipped_before_unscaling:
      return "call the scaler's unscale_ before clipping";
    case wrong_clipping:
      return "clip once, between the step's last backward and its update, and over all tensors";
    case loss_differs:
      return "compare what goes into each script's loss: the model's mode, the targets, the "
             "weights of the terms, and any frozen or averaged model";
    case sees_future:
      return "give it a causal mask, or shift the labels so that no input holds its own target";
    case wrong_labels:
      return "compute the loss from the logits yourself, with the labels shifted once";
    case crosses_documents:
      return "hand the documents' bounds to every module that mixes tokens, or stop packing";
    case not_finite:
      return "print that example, and look there for a log, a root, a division or a row that is "
             "masked whole";
    case buffer_updated_twice:
      return "leave that module out of the checkpoint, or keep it from updating while it is "
             "computed again";
    case buffers_differ:
      return "look at how often, in which mode and on which data each script calls that module";
    case state_not_restored:
      return "save it with the checkpoint, and load it after all else has been made";
    default:
      return nullptr;
  }
}

std::string advice_on_the_passes(const Comparison& failure) {
  if (failure.cause == Cause::wrong_scale && !failure.tensor.empty() && failure.simpler.empty())
    return "look for a hook on that tensor or its module, and at what multiplies the loss";
  if (failure.simpler.empty()) {
    return "look for hooks and hand-written backward passes between that tensor and the loss, and "
           "at what writes to its gradient";
  }
  return fmt::format("run with {}{}", fmt::join(failure.simpler, ", "),
                     failure.simpler.size() > 1 ? ", and undo those one at a time"
                                                : ", to see whether the fault goes");
}

}  // namespace

std::string what_to_try_next(const Comparison& failure) {
  if (const char* advice = failure.cause ? advice_for(*failure.cause) : nullptr) return advice;
  if (const auto& module = failure.module) {
    return fmt::format(
        "read the {} code of {} itself, since its inputs were taken as they came, and put its "
        "plain version back to see that nothing else fails",
        name_of(module->direction), module->name.empty() ? "the model" : module->name);
  }
  switch (failure.stage) {
    case Stage::start:
      return "look at what sets the weights and the optimizer's state between steps, and at what a "
             "checkpoint restores";
    case Stage::data:
      return "print this step's documents and labels, and look at the sampler, the packing and the "
             "masks";
    case Stage::loss:
    case Stage::gradient:
      return advice_on_the_passes(failure);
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

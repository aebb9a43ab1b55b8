#pragma once

#include "harness/replay/replayer.h"
#include "harness/spec/subject.h"
#include "reference/gradient.h"

namespace twinstep {

/// Replays a step's gradient with the reference, one document at a time. It refers to its
/// arguments.
class ReferenceReplayer : public Replayer {
 public:
  /// `weights` has the frozen ones too.
  ReferenceReplayer(const Subject& subject, TensorMap weights,
                    const std::vector<Document>& documents, double loss_scale)
      : subject_(subject),
        weights_(std::move(weights)),
        documents_(documents),
        loss_scale_(loss_scale) {}

  PlainRun replay(Link link, size_t run) override;
  Samples samples(Link link) const override;

  const TensorMap& weights() const { return weights_; }
  double loss_scale() const { return loss_scale_; }
  /// Known once the truth has been replayed.
  FlopCount needed_flops() const { return needed_flops_; }
  /// Whether fp16 would not overflow even at a much larger loss scale.
  bool has_ample_headroom() const;
  /// The norm that the gradient would have if the terms of a single class did not cancel; or 0.
  double size_before_cancelling() const;

 private:
  reference::LossAndGradient run_at_precision(const TensorMap& weights,
                                              reference::Arithmetic arithmetic, double scale) const;
  reference::LossAndGradient run_for_noise(size_t number) const;

  const Subject& subject_;
  TensorMap weights_;
  const std::vector<Document>& documents_;
  double loss_scale_;
  FlopCount needed_flops_;
};

}  // namespace twinstep

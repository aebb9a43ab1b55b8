#pragma once

#include "harness/judge/modules/part_meter.h"
#include "harness/ranks/message.h"
#include "harness/spec/step_record.h"
#include "optimized/model/taps.h"
#include "optimized/packing/merged_targets.h"

namespace twinstep {

/// Listens to one step of a rank, and has each part measured as soon as its backward is done.
class TapListener final : public optimized::Taps {
 public:
  /// `on_progress` follows each part.
  TapListener(const TrainingSpec& spec, std::function<void()> on_progress);

  /// Puts what was found into the rank's reply.
  void report(Message& reply);

  void begin(const optimized::MicroBatch& batch, double loss_factor) override;
  void enter(size_t part) override { part_ = part; }
  void value(Point point, const at::Tensor& tensor) override;
  void gradient(Point point, const at::Tensor& tensor) override;
  void open(size_t bucket, const optimized::BucketView& view) override;
  void finish() override;

 private:
  /// A bucket's gradient, and a copy from before the part added to it.
  struct OpenBucket {
    size_t index;
    at::Tensor gradient;
    at::Tensor before;
  };

  TensorMap parameters_in(size_t bucket, const at::Tensor& flat) const;
  void take_gradients(TappedPart& part);
  TappedRows rows_of_batch() const;
  TappedRows next_targets(int64_t count);
  void end_micro_batch();

  const TrainingSpec& spec_;
  std::function<void()> on_progress_;
  optimized::ModelLayout layout_;

  optimized::MicroBatch batch_;
  optimized::MergedTargets targets_;
  double loss_factor_ = 1;
  std::vector<TappedPart> parts_;
  size_t part_ = 0;
  std::vector<OpenBucket> open_;
  int64_t targets_done_ = 0;
  std::vector<at::Tensor> weight_readings_;
  PartMeasures of_micro_batch_;

  std::vector<ModuleMeasure> measures_;
  std::vector<LossWeight> weights_;
  TensorMap sum_;
  std::map<std::string, double> magnitudes_;  // for each tensor, the sum of its terms' norms
  int64_t micro_batches_ = 0;
};

/// Adds the reports of all ranks to the record of their step.
void add_tap_reports(const std::vector<Message>& replies, StepRecord& record);

}  // namespace twinstep

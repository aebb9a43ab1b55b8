#include "harness/timing/timed_trainer.h"

#include "harness/timing/device.h"
#include "harness/timing/threads.h"
#include "reference/gradient.h"
#include "reference/trainer.h"

namespace twinstep {
namespace {

class TimedReference final : public TimedTrainer {
 public:
  TimedReference(const TrainingSpec& training, const Corpus& corpus, const TensorMap& first_weights,
                 int threads)
      : training_(training),
        first_document_(corpus.document(0)),
        arithmetic_{.dtype = dtype_of(training.precision),
                    .device = training.device == Device::cuda ? at::kCUDA : at::kCPU},
        trainer_(training, corpus, first_weights, arithmetic_.dtype, arithmetic_.device),
        threads_(threads) {}

  void warm_up() override {
    use_threads(threads_);
    reference::loss_and_gradient(training_.model, trainer_.weights(), {first_document_},
                                 training_.objective, arithmetic_);
    wait_for(arithmetic_.device);
  }
  StepReport step() override {
    const StepSummary summary = trainer_.step();
    wait_for(arithmetic_.device);
    return {summary.loss, summary.progress};
  }
  void rest() override { rest_threads(); }
  std::optional<int64_t> peak_resident_bytes() override { return std::nullopt; }

 private:
  TrainingSpec training_;
  Document first_document_;
  reference::Arithmetic arithmetic_;
  reference::PlainTrainer trainer_;
  int threads_;
};

}  // namespace

std::unique_ptr<TimedTrainer> make_timed_reference(const TrainingSpec& training,
                                                   const Corpus& corpus,
                                                   const TensorMap& first_weights, int threads) {
  return std::make_unique<TimedReference>(training, corpus, first_weights, threads);
}

}  // namespace twinstep

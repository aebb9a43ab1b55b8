#include "harness/cli/twin_run.h"

#include "harness/cli/ceiling.h"
#include "harness/contract/sha256.h"
#include "harness/contract/temporary_folder.h"
#include "harness/judge/allowance.h"
#include "harness/judge/exact.h"
#include "harness/judge/judge.h"
#include "harness/launch/script_player.h"
#include "harness/result/terminal.h"
#include "harness/timing/device.h"
#include "harness/timing/stopwatch.h"
#include "harness/timing/threads.h"
#include "reference/optimizer.h"
#include "reference/trainer.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

namespace twinstep {
namespace {

constexpr size_t kMinPairs = 4;
// Records, first weights, the fp64 reference with its gradient, and a noise run.
constexpr double kJudgeBytesPerParameter = 100;

double distance_between(const TensorMap& a, const TensorMap& b) {
  double squares = 0;
  for (const auto& [name, tensor] : a) squares += std::pow(distance(tensor, b.at(name)), 2);
  return std::sqrt(squares);
}

/// One pass through the scenario's script, with checkpoints of its own if it needs any.
class Pass {
 public:
  Pass(const Job& job, Cluster& cluster, std::vector<std::string>& notices) {
    if (job.interrupts_ranks()) store_.emplace(folder_.emplace().path(), Json::object());
    player_.emplace(job.scenario, cluster, store_ ? &*store_ : nullptr, notices);
  }
  ScriptPlayer* operator->() { return player_ ? &*player_ : nullptr; }

 private:
  std::optional<TemporaryFolder> folder_;
  std::optional<optimized::CheckpointStore> store_;
  std::optional<ScriptPlayer> player_;
};

class TwinRun {
 public:
  TwinRun(const Job& job, std::string label, ScenarioResult& result)
      : job_(job),
        training_(job.scenario.training),
        label_(std::move(label)),
        result_(result),
        device_(training_.device == Device::cuda ? at::kCUDA : at::kCPU),
        first_weights_(all_weights(training_.model, job.first_weights)),
        cluster_(job.scenario, job.launched) {}

  /// This also warms the reference up.
  bool judge() {
    Script script{training_, job_.dataset.get(), first_weights_};
    for (const ScriptEvent& event : job_.scenario.events) {
      if (event.action == Action::overflow) script.forced_overflows.insert(event.after_step + 1);
    }
    Judge judge(std::move(script), device_);
    Judge at_checkpoint = judge;
    for (Pass pass(job_, cluster_, result_.notices); !pass->finished();) {
      show("judging", pass->steps() + 1);
      pass->before_step();
      const StepRecord record = cluster_.recorded_step();
      cluster_.rest();
      at::set_num_threads(usable_cores());
      result_.totals = record.summary.progress;
      if (!result_.add_step(record.summary, judge.judge(record))) return false;
      rest_threads();
      judged_weights_ = record.after.weights;

      pass->after_step();
      if (pass->saved_steps() == judge.progress().steps) at_checkpoint = judge;
      if (pass->steps() != judge.progress().steps) judge = at_checkpoint;
    }
    result_.not_checked = judge.not_checked();
    result_.weights_sha256 = sha256_of(judged_weights_);
    result_.execution = cluster_.describe();
    return true;
  }

  void time(double min_time) {
    Speed speed{.reference_threads = job_.total_threads()};
    int passes = 0;
    for (const Stopwatch all; speed.samples.size() < kMinPairs || all.seconds() < min_time;
         ++passes) {
      if (!timed_pass(speed.samples)) return;
    }
    double seconds = 0;
    for (const TimedPair& pair : speed.samples) seconds += pair.optimized / passes;
    const Progress totals = result_.totals.value_or(Progress{});
    speed.speedup = estimate_speedup(speed.samples);
    speed.tokens_per_second = static_cast<double>(totals.tokens) / seconds;
    speed.needed_flops_per_second = totals.flops.needed.approximate() / seconds;
    // A launcher's ranks may be on machines that cannot be measured from here.
    if (job_.launched == nullptr) speed.ceiling_flops_per_second = ceiling_of_run(training_);
    result_.speed = speed;
    result_.require_speedup(job_.scenario.min_speedup);
  }

 private:
  void show(const char* phase, int64_t step) {
    // Quick steps would only flicker, or flood a log.
    if (phase == shown_phase_ && shown_.seconds() < 1) return;
    show_progress(fmt::format("{}: {} step {} of {}", label_, phase, step, training_.steps));
    shown_phase_ = phase;
    shown_ = {};
  }

  double time_reference(reference::PlainTrainer& plain, int64_t step) {
    if (job_.scenario.overflows_in(step)) plain.overflow_next_step();
    at::set_num_threads(job_.total_threads());
    const Stopwatch stopwatch;
    const StepSummary summary = plain.step();
    wait_for(device_);
    const double seconds = stopwatch.seconds();
    rest_threads();
    result_.reference_losses.push_back(summary.loss);
    return seconds;
  }

  double time_optimized() {
    const Stopwatch stopwatch;
    cluster_.step();
    const double seconds = stopwatch.seconds();
    cluster_.rest();
    return seconds;
  }

  // The two take each step back to back, and take turns to go first, so that a machine that speeds
  // up or slows down favours neither.
  bool timed_pass(std::vector<TimedPair>& samples) {
    reference::PlainTrainer plain(training_, *job_.dataset, first_weights_,
                                  dtype_of(training_.precision), device_);
    result_.reference_losses.clear();
    Pass pass(job_, cluster_, result_.notices);
    cluster_.warm_up();  // the pass has assembled a new trainer, whose memory is untouched
    for (; !pass->finished(); pass->after_step()) {
      const int64_t step = pass->steps() + 1;
      show("timing", step);
      pass->before_step();
      cluster_.rest();
      if (step <= std::ssize(result_.reference_losses)) {
        cluster_.step();  // taken again after a kill, and timed already
      } else if (samples.size() % 2 == 0) {
        const double optimized = time_optimized();
        samples.push_back({time_reference(plain, step), optimized});
      } else {
        const double reference = time_reference(plain, step);
        samples.push_back({reference, time_optimized()});
      }
    }
    const double drift = distance_between(plain.weights(), judged_weights_);
    result_.drift = drift / reference::global_norm(judged_weights_);
    return ends_as_judged(cluster_.weights(), drift);
  }

  // Recording synchronises, and can hide a race. So what was timed must end as what was judged:
  // bit for bit on the CPU. A GPU's atomic sums vary, and may carry it as far as rounding carries
  // the reference.
  bool ends_as_judged(const TensorMap& weights, double drift) {
    Comparison comparison =
        compare_exactly(Stage::state, "weights of the timed run", weights, judged_weights_);
    if (training_.device == Device::cuda) {
      comparison.error = distance_between(weights, judged_weights_);
      comparison.allowed = kNoiseMultiple * drift;
    }
    if (comparison.passes()) return true;
    comparison.hint =
        "the unrecorded run ended on other weights than the judged one: a race, or "
        "arithmetic that does not repeat";
    result_.diverge(training_.steps, comparison);
    return false;
  }

  const Job& job_;
  const TrainingSpec& training_;
  std::string label_;
  ScenarioResult& result_;
  at::Device device_;
  TensorMap first_weights_;
  TensorMap judged_weights_;
  Cluster cluster_;
  std::string shown_phase_;
  Stopwatch shown_;
};

}  // namespace

void run_twins(const Job& job, double min_time, const std::string& label, ScenarioResult& result) {
  job.require_memory(job.reference_activation_bytes(sizeof(double)) +
                     kJudgeBytesPerParameter *
                         static_cast<double>(parameter_count(job.scenario.training.model)));
  TwinRun run(job, label, result);
  if (run.judge()) run.time(min_time);
}

}  // namespace twinstep

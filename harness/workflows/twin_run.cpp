#include "harness/workflows/twin_run.h"

#include "harness/io/stopwatch.h"
#include "harness/judge/noise/allowance.h"
#include "harness/timing/ceiling.h"
#include "harness/timing/device.h"
#include "harness/timing/threads.h"
#include "harness/workflows/judged_run.h"
#include "harness/workflows/pack_fill.h"
#include "optimized/zero/memory_plan.h"
#include "reference/optimizers/optimizer.h"
#include "reference/trainer.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

constexpr size_t kMinPairs = 4;
// A timing that has taken this long ends as soon as its interval is this tight.
constexpr double kLongTiming = 20;
constexpr double kTightInterval = 1.05;

// A timing gets new processes, so that no earlier scenario has shaped their memory.
Cluster cluster_for(const Job& job, RankPool& pool) {
  if (job.scenario.timed || job.launched != nullptr) return {job.scenario, job.launched};
  return {job.scenario, pool};
}

class TwinRun {
 public:
  TwinRun(const Job& job, RankPool& pool, std::string label, Observer& observer,
          ScenarioResult& result)
      : job_(job),
        training_(job.scenario.training),
        label_(std::move(label)),
        result_(result),
        device_(training_.device == Device::cuda ? at::kCUDA : at::kCPU),
        cluster_(cluster_for(job, pool)),
        progress_(observer) {}

  /// Whether every step passes. Judging also warms the reference up for the timing.
  bool judge() {
    const Judging judging{.threads = usable_cores(),
                          .before_step = [this](int64_t step) { show("judging", step); }};
    judged_weights_ = judge_run(job_, cluster_, judging, result_);
    return !result_.first_divergence;
  }

  void repeat() { repeat_unrecorded(job_, cluster_, judged_weights_, result_); }

  void time(double min_time) {
    first_weights_ = all_weights(training_.model, job_.first_weights);
    Speed speed{.reference_threads = job_.total_threads()};
    int passes = 0;
    const Stopwatch all;
    // On a GPU the reference must finish, since its drift is the allowance of the second run.
    const auto is_tight = [&] {
      if (all.seconds() < std::max(min_time, kLongTiming) || speed.samples.size() < 3) return false;
      const Speedup found = estimate_speedup(speed.samples);
      return training_.repeats() && found.high < kTightInterval * found.value;
    };
    double seconds = 0;
    for (; !is_tight() && (speed.samples.size() < kMinPairs || all.seconds() < min_time);
         ++passes) {
      if (!timed_pass(speed.samples, seconds, is_tight)) return;
    }
    for (const TimedPair& pair : speed.samples) seconds += pair.optimized;
    seconds /= passes;
    const Progress totals = result_.totals.value_or(Progress{});
    speed.speedup = estimate_speedup(speed.samples);
    speed.tokens_per_second = static_cast<double>(totals.tokens) / seconds;
    speed.needed_flops_per_second = totals.flops.needed.approximate() / seconds;
    speed.executed_flops_per_second = totals.flops.executed.approximate() / seconds;
    // A launcher's ranks may be on machines that cannot be measured from here.
    if (job_.launched == nullptr) speed.ceiling_flops_per_second = ceiling_of_run(training_);
    speed.phases = profile_first_step();
    result_.speed = speed;
    result_.require_speedup(job_.scenario.min_speedup);
  }

 private:
  void show(const char* phase, int64_t step) {
    if (std::exchange(shown_phase_, phase) != phase) progress_.restart();
    progress_.update(fmt::format("{}: {} step {} of {}", label_, phase, step, training_.steps));
  }

  TimeShares profile_first_step() {
    cluster_.start(training_.zero);
    cluster_.warm_up();
    return time_by_phase(cluster_.profiled_step());
  }

  double time_reference(reference::PlainTrainer& plain, int64_t step) {
    if (job_.scenario.overflows_in(step)) plain.overflow_next_step();
    use_threads(job_.total_threads());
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
  // up or slows down favours neither. Once the interval `is_tight` ours goes on alone, and those
  // steps add to `unpaired_seconds`.
  bool timed_pass(std::vector<TimedPair>& samples, double& unpaired_seconds,
                  const std::function<bool()>& is_tight) {
    reference::PlainTrainer plain(training_, *job_.dataset, first_weights_,
                                  dtype_of(training_.precision), device_);
    result_.reference_losses.clear();
    Pass pass(job_, cluster_, result_.notices);
    cluster_.warm_up();  // the pass has assembled a new trainer, whose memory is untouched
    int64_t timed = 0;
    for (; !pass->finished(); pass->after_step()) {
      const int64_t step = pass->steps() + 1;
      show("timing", step);
      pass->before_step();
      cluster_.rest();
      if (step <= std::exchange(timed, std::max(timed, step))) {
        cluster_.step();  // taken again after a kill, and timed already
      } else if (is_tight()) {
        unpaired_seconds += time_optimized();
      } else if (samples.size() % 2 == 0) {
        const double optimized = time_optimized();
        samples.push_back({.reference = time_reference(plain, step), .optimized = optimized});
      } else {
        const double reference = time_reference(plain, step);
        samples.push_back({.reference = reference, .optimized = time_optimized()});
      }
    }
    if (std::ssize(result_.reference_losses) < timed)
      return ends_as_judged(job_, cluster_, judged_weights_, 0, result_);
    const double drift = distance(plain.weights(), judged_weights_);
    result_.drift = drift / reference::global_norm(judged_weights_);
    // A GPU's sums do not repeat, so its two runs may drift apart as far as the reference does.
    return ends_as_judged(job_, cluster_, judged_weights_, kNoiseMultiple * drift, result_);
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
  LoopProgress progress_;
};

std::vector<double> state_bytes_by_stage(TrainingSpec training) {
  std::vector<double> bytes;
  for (training.zero.stage = 0; training.zero.stage <= 3; ++training.zero.stage) {
    const optimized::MemoryPlan plan = optimized::plan_memory(training);
    bytes.push_back(plan.device_state + plan.host_state);
  }
  return bytes;
}

}  // namespace

void run_twins(const Job& job, RankPool& pool, double min_time, const std::string& label,
               Observer& observer, ScenarioResult& result) {
  TwinRun run(job, pool, label, observer, result);
  const bool agrees = run.judge();
  result.packs = pack_fill(job);
  if (!agrees) return;
  result.predicted_state_bytes = state_bytes_by_stage(job.scenario.training);
  if (job.scenario.timed) {
    run.time(min_time);
  } else {
    run.repeat();
  }
}

}  // namespace twinstep

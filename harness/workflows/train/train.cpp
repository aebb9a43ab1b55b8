#include "harness/workflows/train/train.h"

#include "harness/input/scenario/model_folder.h"
#include "harness/io/errors.h"
#include "harness/io/process/stop_signals.h"
#include "harness/io/sha256.h"
#include "harness/io/stopwatch.h"
#include "harness/ranks/script_player.h"
#include "harness/result/terminal.h"
#include "harness/spec/step_record_json.h"
#include "harness/timing/ceiling.h"
#include "harness/timing/threads.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/targets.h"
#include "harness/workflows/train/train_folder.h"

namespace twinstep {
namespace {

constexpr size_t kStepsInResult = 1000;  // the last ones; the log has them all

class Training {
 public:
  Training(const Job& job, const TrainRequest& request, Observer& observer, ScenarioResult& result)
      : job_(job),
        training_(job.scenario.training),
        observer_(observer),
        result_(result),
        folder_(request.out, job),
        cluster_(job.scenario, job.launched),
        progress_(observer) {
    if (request.peak_tflops) {
      peak_ = *request.peak_tflops * 1e12 * training_.zero.ranks;
    } else if (job.launched == nullptr) {  // a launcher's machines cannot be measured from here
      use_threads(job.total_threads());
      peak_ = speed_.ceiling_flops_per_second = ceiling_of_run(training_);
    }
  }

  void run() {
    ScriptPlayer player(job_.scenario, cluster_, &folder_.store(), result_.notices);
    if (player.steps() > training_.steps) {
      throw InputError(
          "{}: its checkpoint is at step {}, past steps = {}; raise steps, or name "
          "another folder",
          folder_.store().folder().string(), player.steps(), training_.steps);
    }
    if (player.steps() > 0)
      result_.notices.push_back(fmt::format("resumed from step {}", player.steps()));
    result_.extra["resumed_from_step"] = player.steps();
    go_back_to(player);

    while (!player.finished() && !stop_requested()) {
      player.before_step();
      const int64_t step = take_step();
      player.after_step();
      if (player.steps() != step) go_back_to(player);
    }
    player.save();
    finish(player.finished());
  }

 private:
  void go_back_to(const ScriptPlayer& player) {
    for (; notices_shown_ < result_.notices.size(); ++notices_shown_) {
      observer_.notice(result_.notices[notices_shown_]);
    }
    totals_ = player.resumed_from().value_or(Progress{});
    std::erase_if(result_.steps,
                  [&](const StepResult& each) { return each.summary.step > totals_.steps; });
    result_.totals = totals_;
    if (const auto loss = folder_.rewind_log(totals_.steps)) result_.earlier_loss = loss;
  }

  int64_t take_step() {
    const Stopwatch stopwatch;
    const StepSummary summary = cluster_.step();
    const double seconds = stopwatch.seconds();
    const Progress before = std::exchange(totals_, summary.progress.value_or(Progress{}));
    const auto tokens = static_cast<double>(totals_.tokens - before.tokens);
    const double flops = totals_.flops.needed.approximate() - before.flops.needed.approximate();
    seconds_ += seconds;
    tokens_ += tokens;
    flops_ += flops;

    folder_.log(log_line(summary, seconds, tokens, flops));
    if (result_.steps.size() == kStepsInResult) result_.steps.erase(result_.steps.begin());
    result_.steps.push_back({summary});
    result_.totals = totals_;
    if (summary.outcome == Outcome::updated && !std::isfinite(summary.grad_norm.value_or(0))) {
      throw RunError(
          "the gradient of step {} is not finite, so it was not saved; lower the "
          "learning rate, or set clip_norm",
          summary.step);
    }
    show(summary, tokens / seconds, flops / seconds);
    return summary.step;
  }

  Json log_line(const StepSummary& summary, double seconds, double tokens, double flops) const {
    Json line{{"step", summary.step}, {"loss", nullptr}};
    line.update(Json(summary));
    line.erase("totals");
    line.update({{"flops", totals_.flops},
                 {"documents", totals_.documents},
                 {"tokens", totals_.tokens},
                 {"targets", totals_.targets},
                 {"loss_scale", totals_.loss_scale},
                 {"seconds", seconds},
                 {"tokens_per_second", tokens / seconds},
                 {"tflops_per_second", flops / seconds / 1e12}});
    if (peak_) line["utilisation"] = flops / seconds / *peak_;
    return line;
  }

  void show(const StepSummary& summary, double tokens_per_second, double flops_per_second) {
    std::string text = fmt::format("step {} of {}", summary.step, training_.steps);
    if (summary.loss) text += fmt::format("  loss {:.4f}", *summary.loss);
    text += fmt::format("  {} tokens/s  {:.3g} TFLOP/s",
                        with_commas(std::llround(tokens_per_second)), flops_per_second / 1e12);
    if (peak_) text += fmt::format("  utilisation {:.0f}%", 100 * flops_per_second / *peak_);
    if (summary.outcome != Outcome::updated) {
      text += fmt::format("  skipped: {}", name_of(summary.outcome.value_or(Outcome{})));
    }
    if (summary.step == training_.steps) progress_.restart();  // the last is always shown
    progress_.update(text);
  }

  void finish(bool finished) {
    const TensorMap weights = cluster_.weights();
    if (finished) write_model_folder(folder_.store().folder(), training_.model, weights);
    if (finished) copy_tokenizer(job_.scenario.data, folder_.store().folder());
    result_.weights_sha256 = sha256_of(weights);
    result_.execution = cluster_.describe();
    result_.extra["finished"] = finished;
    if (seconds_ > 0) {
      speed_.tokens_per_second = tokens_ / seconds_;
      speed_.needed_flops_per_second = flops_ / seconds_;
      result_.speed = speed_;
    }
  }

  const Job& job_;
  const TrainingSpec& training_;
  Observer& observer_;
  ScenarioResult& result_;
  TrainFolder folder_;
  Cluster cluster_;
  std::optional<double> peak_;  // FLOP/s of all ranks together
  Progress totals_;
  Speed speed_;
  double seconds_ = 0;  // seconds_, tokens_ and flops_ count only this process's steps
  double tokens_ = 0;
  double flops_ = 0;
  size_t notices_shown_ = 0;
  LoopProgress progress_;
};

}  // namespace

TrainResult run_training(const TrainRequest& request, Observer& observer) {
  const Job job(request.scenario, request);
  require_targets(job);
  ScenarioResult result = job.blank_result(
      command_line({"train", request.scenario, "--out", request.out}, request.overrides));
  result.assurance = no_assurance();
  defer_stop_signals();  // until here a signal loses nothing, and should not wait for the data
  result.attempt([&] {
    if (const auto missing = job.missing_device()) throw RunError("{}", *missing);
    job.require_memory(0);
    try {
      Training(job, request, observer, result).run();
    } catch (const optimized::ForeignCheckpoint& foreign) {
      if (foreign.key != "data.fingerprint") throw;
      throw InputError(
          "{}. The documents differ: check the file and the keys of [data]. Unless it is set, "
          "data.max_length follows batch.micro_batch_tokens; here it is {}",
          foreign.what(), job.scenario.data.max_length);
    }
  });
  return {.scenario = std::move(result),
          .folder = request.out,
          .planned_steps = job.scenario.training.steps};
}

}  // namespace twinstep

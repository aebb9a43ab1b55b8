#include "harness/workflows/gate/script_sampler.h"

#include "harness/io/errors.h"

namespace twinstep {
namespace {

// A turn is long beside the cold caches that it begins with, and short beside a machine's moods.
constexpr double kTurnSeconds = 0.05;
constexpr double kLeastSampleSeconds = 2;
// Once the budget is spent, a turn has hung if it takes this many times the longest so far.
constexpr double kTurnPatienceFactor = 10;
constexpr double kTurnPatienceSeconds = 30;
constexpr double kProfilePatienceSeconds = 600;
constexpr size_t kModulesShown = 5;

class ScriptSampler {
 public:
  ScriptSampler(std::array<TimedScript, 2>& scripts, const RecordingRequest& request,
                std::vector<std::string>& notices, Measure measure)
      : scripts_(scripts), request_(request), notices_(notices), measure_(measure) {}

  std::vector<PairedSample> operator()(double seconds_left) {
    seconds_left_ = seconds_left;
    if (!one_at_a_time_) {
      try {
        return pair(interleaved());
      } catch (const RunError&) {
        if (samples_ > 0) throw;
        one_at_a_time_ = true;
      }
    }
    Steps steps = one_after_the_other();
    if (samples_ == 0) {
      notices_.emplace_back(
          "the two cannot run side by side, as when both need one port, so they take turns by "
          "whole runs; that is noisier");
    }
    return pair(steps);
  }

 private:
  using Steps = std::array<std::vector<ScriptStep>, 2>;  // base's, head's

  std::unique_ptr<PacedScript> launch(size_t side) const {
    const TimedScript& script = scripts_.at(side);
    return std::make_unique<PacedScript>(side == 0 ? "base" : "head", script.command,
                                         script.data_ranks, request_, measure_);
  }

  void await_start(PacedScript& script, const Stopwatch& since_launch) {
    if (!script.await_start(std::max(seconds_left_, kTurnPatienceFactor * start_seconds_)))
      throw Undecided("the scripts did not begin to train within the budget; raise --budget");
    start_seconds_ = std::max(start_seconds_, since_launch.seconds());
  }

  std::vector<ScriptStep> take(PacedScript& script, int64_t steps) {
    const Stopwatch turn;
    std::vector<ScriptStep> taken = script.take(
        steps, std::max(seconds_left_, kTurnPatienceSeconds + kTurnPatienceFactor * longest_turn_));
    longest_turn_ = std::max(longest_turn_, turn.seconds());
    return taken;
  }

  // Adds a turn. False if the script has ended.
  bool extend(PacedScript& script, int64_t count, std::vector<ScriptStep>& steps) {
    const std::vector<ScriptStep> taken = take(script, count);
    steps.insert(steps.end(), taken.begin(), taken.end());
    return std::ssize(taken) == count;
  }

  static double seconds_of(const std::vector<ScriptStep>& steps) {
    double seconds = 0;
    for (const ScriptStep& each : steps) seconds += each.seconds;
    return seconds;
  }

  static int64_t steps_in_a_turn(const std::vector<ScriptStep>& steps) {
    if (steps.empty()) return 1;
    return std::llround(
        std::ceil(kTurnSeconds * static_cast<double>(steps.size()) / seconds_of(steps)));
  }

  double sample_seconds() const { return std::max(kLeastSampleSeconds, start_seconds_ / 2); }

  Steps interleaved() {
    const Stopwatch since_launch;
    std::array<std::unique_ptr<PacedScript>, 2> running;
    const size_t first = samples_ % 2;
    for (const size_t side : {first, 1 - first}) running.at(side) = launch(side);
    for (const auto& each : running) await_start(*each, since_launch);
    for (const auto& each : running) take(*each, 1);  // which makes the optimizer's state
    Steps steps;
    for (size_t turn = first; seconds_of(steps[0]) + seconds_of(steps[1]) < sample_seconds();
         ++turn) {
      const int64_t count = steps_in_a_turn(steps[0]);
      bool go_on = true;
      for (const size_t side : {turn % 2, 1 - turn % 2})
        go_on = extend(*running.at(side), count, steps.at(side)) && go_on;
      if (!go_on) break;
    }
    return steps;
  }

  Steps one_after_the_other() {
    Steps steps;
    const size_t first = samples_ % 2;
    for (const size_t side : {first, 1 - first}) {
      const Stopwatch since_launch;
      const std::unique_ptr<PacedScript> script = launch(side);
      await_start(*script, since_launch);
      take(*script, 1);
      std::vector<ScriptStep>& own = steps.at(side);
      const auto wants_more = [&] {
        return side == first ? seconds_of(own) < sample_seconds() / 2
                             : own.size() < steps.at(first).size();
      };
      while (wants_more() && extend(*script, steps_in_a_turn(own), own)) {
      }
    }
    return steps;
  }

  std::vector<PairedSample> pair(const Steps& steps) {
    std::vector<PairedSample> pairs;
    for (size_t i = 0; i < std::min(steps[0].size(), steps[1].size()); ++i) {
      pairs.push_back({.base = steps[0][i].seconds, .head = steps[1][i].seconds});
      for (const size_t side : {0, 1}) scripts_.at(side).steps.push_back(steps.at(side)[i]);
    }
    if (pairs.empty()) throw Undecided("a script must take at least 3 updates to be timed");
    ++samples_;
    return pairs;
  }

  std::array<TimedScript, 2>& scripts_;
  const RecordingRequest& request_;
  std::vector<std::string>& notices_;
  Measure measure_;
  size_t samples_ = 0;
  bool one_at_a_time_ = false;
  double seconds_left_ = 0;
  double start_seconds_ = 0;
  double longest_turn_ = 0;
};

}  // namespace

std::function<std::vector<PairedSample>(double)> script_sampler(std::array<TimedScript, 2>& scripts,
                                                                const RecordingRequest& request,
                                                                std::vector<std::string>& notices) {
  return ScriptSampler(scripts, request, notices, Measure::phases);
}

std::vector<TimeChange> profile_modules(std::array<TimedScript, 2> scripts,
                                        const RecordingRequest& request,
                                        std::vector<std::string>& notices) {
  for (TimedScript& each : scripts) each.steps.clear();
  try {
    std::vector<std::string> told_already;
    ScriptSampler(scripts, request, told_already, Measure::modules)(kProfilePatienceSeconds);
  } catch (const std::runtime_error& error) {
    notices.push_back(fmt::format("the modules could not be timed: {}", error.what()));
    return {};
  }
  const auto typical = [](const TimedScript& script) {
    std::vector<NamedSeconds> steps;
    std::ranges::transform(script.steps, std::back_inserter(steps), &ScriptStep::modules);
    return median_of(steps);
  };
  std::vector<TimeChange> changes = changes_of_modules(typical(scripts[0]), typical(scripts[1]));
  changes.resize(std::min(changes.size(), kModulesShown));
  return changes;
}

}  // namespace twinstep

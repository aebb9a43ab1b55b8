#include "harness/workflows/gate/paired_sampling.h"

#include "harness/io/errors.h"
#include "harness/io/stopwatch.h"
#include "harness/result/terminal.h"

namespace twinstep {
namespace {

constexpr double kRisk = 0.05;  // of a wrong interval anywhere in one gate
// Once the budget is spent, a run has hung if it takes this many times the longest one so far.
constexpr double kHangFactor = 10;
constexpr double kHangSeconds = 2;

GateResult& gate_of(ScenarioResult& result, const GateRules& rules) {
  GateResult& gate = result.gate ? *result.gate : result.gate.emplace();
  gate.max_slowdown = rules.max_slowdown;
  return gate;
}

class Sampler {
 public:
  Sampler(const PairedTiming& timing, const GateRules& rules, double risk, const Stopwatch& clock,
          Observer& observer)
      : timing_(timing),
        rules_(rules),
        risk_(risk),
        clock_(clock),
        result_(*timing.result),
        gate_(gate_of(result_, rules)),
        progress_(observer) {}

  /// Takes one more sample. False once there is an answer, or the budget is spent.
  bool advance() {
    if (over_) return false;
    over_ = true;  // stays so if the sample throws
    result_.attempt([&] {
      try {
        over_ = clock_.seconds() + last_sample_seconds_ > rules_.budget || take_sample().settled;
        if (over_) conclude();
      } catch (const Undecided& why) {
        leave_undecided(result_, rules_, why.what());
      }
    });
    return !over_;
  }

 private:
  std::vector<PairedSample> take_turns() {
    double seconds = timing_.sample_seconds;
    if (!base_) {
      base_ = timing_.start_base();
      head_ = timing_.start_head();
      measure_pair(/*base_first=*/true);  // fills caches, and waits until both have started
      if (timing_.fresh_processes) {
        seconds = std::max(seconds, sample_clock_.seconds());
      } else {
        sample_clock_ = {};  // later samples have no start-up
      }
    }
    std::vector<PairedSample> turns;
    // The order swaps every time, so that a machine that speeds up or slows down favours neither.
    for (double spent = 0; turns.empty() || spent < seconds;) {
      turns.push_back(measure_pair(pairs_++ % 2 == 0));
      spent += turns.back().base + turns.back().head;
    }
    if (timing_.fresh_processes) base_ = head_ = nullptr;
    return turns;
  }

  Decision take_sample() {
    sample_clock_ = {};
    gate_.samples.push_back(sample_of(
        timing_.take_turns ? timing_.take_turns(rules_.budget - clock_.seconds()) : take_turns()));
    last_sample_seconds_ = sample_clock_.seconds();
    gate_.ratio = estimate_robustly(gate_.samples, risk_, rules_.max_slowdown);
    progress_.update(fmt::format("{}: head/base is {} after sample {}", result_.name,
                                 format_time_ratio(gate_), gate_.samples.size()));
    return decide(gate_.ratio, rules_.max_slowdown);
  }

  PairedSample measure_pair(bool base_first) {
    const Measurement first = base_first ? measure(*base_, "base") : measure(*head_, "head");
    const Measurement second = base_first ? measure(*head_, "head") : measure(*base_, "base");
    if (first.work != second.work) {
      throw Undecided(fmt::format("the two do different work, {} and {}", to_text(first.work),
                                  to_text(second.work)));
    }
    return base_first ? PairedSample{.base = first.seconds, .head = second.seconds}
                      : PairedSample{.base = second.seconds, .head = first.seconds};
  }

  Measurement measure(TimedCommand& command, const char* name) {
    const double patience =
        std::max(rules_.budget - clock_.seconds(), kHangSeconds + kHangFactor * longest_run_);
    const Stopwatch stopwatch;
    const std::optional<Measurement> run = command.measure(patience);
    if (!run && longest_run_ == 0) {
      throw Undecided(fmt::format("{} did not end once within the budget; raise --budget", name));
    }
    if (!run) {
      throw RunError("{} had not ended after {}, though nothing before took more than {}", name,
                     format_seconds(patience), format_seconds(longest_run_));
    }
    longest_run_ = std::max(longest_run_, stopwatch.seconds());
    return *run;
  }

  std::string samples_needed() const {
    if (gate_.samples.empty() || std::isfinite(gate_.ratio.high)) return "";
    return fmt::format(": an answer needs {} samples or more, and each takes {}", kFewestSamples,
                       format_seconds(last_sample_seconds_));
  }

  void conclude() {
    gate_.answer = decide(gate_.ratio, rules_.max_slowdown).answer;
    const double allowed = 100 * rules_.max_slowdown;
    if (gate_.answer == Answer::slower) {
      result_.exit_code = more_serious(result_.exit_code, ExitCode::too_slow);
      result_.reason = fmt::format("head takes at least {:.1f}% longer than base; {:g}% is allowed",
                                   100 * (gate_.ratio.low - 1), allowed);
    } else if (gate_.answer == Answer::inconclusive) {
      leave_undecided(result_, rules_,
                      fmt::format("{:g} s were too few to show or rule out a slowdown of {:g}%; "
                                  "raise --budget{}",
                                  rules_.budget, allowed, samples_needed()));
    }
  }

  const PairedTiming& timing_;
  const GateRules& rules_;
  double risk_;
  const Stopwatch& clock_;
  ScenarioResult& result_;
  GateResult& gate_;
  std::shared_ptr<TimedCommand> base_;
  std::shared_ptr<TimedCommand> head_;
  Stopwatch sample_clock_;
  int64_t pairs_ = 0;
  double longest_run_ = 0;
  double last_sample_seconds_ = 0;
  bool over_ = false;
  LoopProgress progress_;
};

}  // namespace

void sample_until_decided(const std::vector<PairedTiming>& timings, const GateRules& rules,
                          Observer& observer) {
  const Stopwatch clock;
  std::vector<Sampler> samplers;
  samplers.reserve(timings.size());
  for (const PairedTiming& timing : timings) {
    samplers.emplace_back(timing, rules, kRisk / static_cast<double>(timings.size()), clock,
                          observer);
  }
  for (bool any_open = true; any_open;) {
    any_open = false;
    for (Sampler& sampler : samplers) any_open = sampler.advance() || any_open;
  }
}

void leave_undecided(ScenarioResult& result, const GateRules& rules, const std::string& why) {
  gate_of(result, rules).answer = Answer::inconclusive;
  result.reason += (result.reason.empty() ? "" : "; ") + ("inconclusive: " + why);
  if (rules.strict) result.exit_code = more_serious(result.exit_code, ExitCode::too_slow);
}

}  // namespace twinstep

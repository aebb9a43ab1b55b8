#include "harness/workflows/gate/paired_sampling.h"

#include "harness/io/errors.h"
#include "harness/cli/terminal_observer.h"
#include "harness/result/terminal.h"
#include "harness/io/stopwatch.h"

namespace twinstep {
namespace {

constexpr double kRisk = 0.05;  // of a wrong interval anywhere in one gate
// Once the budget is spent, a turn has hung if it takes this many times the longest one so far.
constexpr double kHangFactor = 10;
constexpr double kHangSeconds = 2;

/// Ends a duel without an answer, and is nobody's failure.
struct Undecided : std::runtime_error {
  using std::runtime_error::runtime_error;
};

GateResult& gate_of(ScenarioResult& result, const GateRules& rules) {
  GateResult& gate = result.gate ? *result.gate : result.gate.emplace();
  gate.max_slowdown = rules.max_slowdown;
  return gate;
}

class Sampler {
 public:
  Sampler(const Duel& duel, const GateRules& rules, double risk, const Stopwatch& clock)
      : duel_(duel),
        rules_(rules),
        risk_(risk),
        clock_(clock),
        result_(*duel.result),
        gate_(gate_of(result_, rules)) {}

  /// False once it is over.
  bool advance() {
    if (over_) return false;
    over_ = true;  // unless a sample ends well, and settles nothing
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
  Decision take_sample() {
    Stopwatch stopwatch;
    if (!base_) {
      base_ = duel_.start_base();
      head_ = duel_.start_head();
      take_turns(/*base_first=*/true);         // fills caches, and waits until both have started
      if (!duel_.fresh_sides) stopwatch = {};  // later samples will not pay for that
    }
    DuelSample sum;
    double count = 0;
    // The order swaps every time, so that a machine that speeds up or slows down favours neither.
    while (count == 0 || sum.base + sum.head < duel_.sample_seconds) {
      const DuelSample turns = take_turns(pairs_++ % 2 == 0);
      sum = {sum.base + turns.base, sum.head + turns.head};
      count += 1;
    }
    if (duel_.fresh_sides) base_ = head_ = nullptr;
    last_sample_seconds_ = stopwatch.seconds();

    gate_.samples.push_back({sum.base / count, sum.head / count});
    gate_.ratio = estimate_time_ratio(gate_.samples, risk_);
    progress_.update(fmt::format("{}: head/base is {} after sample {}", result_.name,
                                 format_time_ratio(gate_), gate_.samples.size()));
    return decide(gate_.ratio, rules_.max_slowdown);
  }

  DuelSample take_turns(bool base_first) {
    const Turn first = base_first ? turn_of(*base_, "base") : turn_of(*head_, "head");
    const Turn second = base_first ? turn_of(*head_, "head") : turn_of(*base_, "base");
    if (first.work != second.work) {
      throw Undecided(fmt::format("the two do different work, {} and {}", to_text(first.work),
                                  to_text(second.work)));
    }
    return base_first ? DuelSample{first.seconds, second.seconds}
                      : DuelSample{second.seconds, first.seconds};
  }

  Turn turn_of(Side& side, const char* name) {
    const double patience =
        std::max(rules_.budget - clock_.seconds(), kHangSeconds + kHangFactor * longest_turn_);
    const Stopwatch stopwatch;
    const std::optional<Turn> turn = side.take_turn(patience);
    if (!turn && longest_turn_ == 0) {
      throw Undecided(fmt::format("{} did not end once within the budget; raise --budget", name));
    }
    if (!turn) {
      throw RunError("{} had not ended after {}, though nothing before took more than {}", name,
                     format_seconds(patience), format_seconds(longest_turn_));
    }
    longest_turn_ = std::max(longest_turn_, stopwatch.seconds());
    return *turn;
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

  const Duel& duel_;
  const GateRules& rules_;
  double risk_;
  const Stopwatch& clock_;
  ScenarioResult& result_;
  GateResult& gate_;
  std::shared_ptr<Side> base_;
  std::shared_ptr<Side> head_;
  int64_t pairs_ = 0;
  double longest_turn_ = 0;
  double last_sample_seconds_ = 0;
  bool over_ = false;
  ProgressLine progress_;
};

}  // namespace

void hold_duels(const std::vector<Duel>& duels, const GateRules& rules) {
  const Stopwatch clock;
  std::vector<Sampler> samplers;
  samplers.reserve(duels.size());
  for (const Duel& duel : duels) {
    samplers.emplace_back(duel, rules, kRisk / static_cast<double>(duels.size()), clock);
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

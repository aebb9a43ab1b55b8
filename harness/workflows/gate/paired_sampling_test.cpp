#include "harness/workflows/gate/paired_sampling.h"

#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

using namespace testing;

// Takes no time, and says what it is told to.
class ScriptedCommand final : public TimedCommand {
 public:
  explicit ScriptedCommand(std::function<std::optional<Measurement>()> script)
      : script_(std::move(script)) {}
  std::optional<Measurement> measure(double) override { return script_(); }

 private:
  std::function<std::optional<Measurement>()> script_;
};

using Script = std::function<std::optional<Measurement>()>;

PairedTiming timing_of(const Script& base, const Script& head, ScenarioResult& result) {
  return {.start_base = [base] { return std::make_unique<ScriptedCommand>(base); },
          .start_head = [head] { return std::make_unique<ScriptedCommand>(head); },
          .sample_seconds = 10,
          .result = &result};
}

ScenarioResult outcome(const Script& base, const Script& head, const GateRules& rules = {}) {
  ScenarioResult result;
  Observer silent;
  sample_until_decided({timing_of(base, head, result)}, rules, silent);
  return result;
}

Script takes(double seconds, const Json& work = {}) {
  return [=] { return Measurement{seconds, work}; };
}

Answer answer_of(const ScenarioResult& result) { return result.gate.value_or(GateResult{}).answer; }

TEST(PairedTiming, OnlyASlowdownPastTheLimitFails) {
  for (const auto& [head, answer] :
       {std::pair{0.8, Answer::faster}, {1.04, Answer::same}, {1.06, Answer::slower}}) {
    const ScenarioResult result = outcome(takes(1), takes(head));
    EXPECT_EQ(answer_of(result), answer);
    EXPECT_EQ(result.exit_code, answer == Answer::slower ? ExitCode::too_slow : ExitCode::ok);
  }
  EXPECT_EQ(answer_of(outcome(takes(1), takes(1.06), {.max_slowdown = 0.1})), Answer::same);
}

TEST(PairedTiming, GoingSecondIsNoHandicap) {
  int runs = 0;
  const Script command = [&] { return Measurement{runs++ % 2 == 0 ? 1 : 1.5}; };
  EXPECT_EQ(answer_of(outcome(command, command)), Answer::same);
}

TEST(PairedTiming, EachOfManyComparisonsNeedsMoreEvidence) {
  const auto samples_of_first = [](size_t comparisons) {
    std::vector<ScenarioResult> results(comparisons);
    std::vector<PairedTiming> timings;
    timings.reserve(comparisons);
    for (ScenarioResult& result : results) {
      const Script head = [run = 0]() mutable { return Measurement{1.15 + 0.3 * std::sin(++run)}; };
      timings.push_back(timing_of(takes(1), head, result));
    }
    Observer silent;
    sample_until_decided(timings, {}, silent);
    return results[0].gate.value_or(GateResult{}).samples.size();
  };
  EXPECT_GT(samples_of_first(50), samples_of_first(1));
}

TEST(PairedTiming, DifferentWorkIsNotCompared) {
  const ScenarioResult result = outcome(takes(1, 100), takes(2, 200));
  EXPECT_EQ(answer_of(result), Answer::inconclusive);
  EXPECT_THAT(result.reason, HasSubstr("different work"));
}

TEST(PairedTiming, AHeadThatHangsIsAnErrorAndNotInconclusive) {
  EXPECT_EQ(outcome(takes(1), [] { return std::nullopt; }).exit_code, ExitCode::unfinished);
}

}  // namespace
}  // namespace twinstep

#include "harness/workflows/gate/script_counts.h"

#include "harness/io/errors.h"
#include "harness/timing/ceiling.h"

namespace twinstep {
namespace {

// Steps run on for about this long before the script is held, and the budget is looked at.
constexpr double kSecondsBetweenHolds = 2;

double size_of(std::span<const ScriptStep> steps) {
  double size = 0;
  for (const ScriptStep& step : steps) size += step.size();
  return size;
}

}  // namespace

TakenSteps take_steps(PacedScript script, int64_t skip, int64_t wanted, double budget) {
  script.await_start(INFINITY);  // a hang is found by other means
  if (script.description().empty() && script.has_ended())
    throw RunError("the command took no step: {}", script.why_no_step());
  script.take(1 + skip, INFINITY);  // the first makes the optimizer's state
  TakenSteps taken{.description = script.description()};
  for (double spent = 0; std::ssize(taken.steps) < wanted && spent <= budget;) {
    const auto done = static_cast<double>(taken.steps.size());
    const int64_t fit =
        done == 0 ? 1 : std::llround(std::ceil(kSecondsBetweenHolds * done / spent));
    const auto turn = script.take(std::min(fit, wanted - std::ssize(taken.steps)), INFINITY);
    for (const ScriptStep& step : turn) spent += taken.steps.emplace_back(step).seconds;
    if (script.has_ended()) break;
  }
  if (taken.steps.empty())
    throw RunError("a script must take at least {} updates to be timed", 3 + skip);
  return taken;
}

ScriptWork add_counts(ScriptFigures& figures, std::span<const ScriptStep> timed,
                      const TakenSteps& counted, std::optional<double> peak_tflops) {
  ScriptWork work;
  for (const ScriptStep& step : counted.steps) work += step.work;
  // The two runs have the same batches only if the script is seeded, so counts carry over by size.
  const double per_second = size_of(timed) / size_of(counted.steps) /
                            (static_cast<double>(timed.size()) * figures.step_seconds);
  figures.tokens_per_second.reset();
  if (work.tokens > 0) figures.tokens_per_second = static_cast<double>(work.tokens) * per_second;
  const double rate = work.needed.approximate() * per_second;
  if (rate == 0) return work;
  figures.needed_flops_per_second = rate;
  if (peak_tflops) {
    figures.utilisation = rate / (*peak_tflops * 1e12 * static_cast<double>(figures.ranks));
  } else if (!figures.peak_gpu_bytes) {
    const bool is_wide = counted.description.value("precision", "fp32") == "fp32";
    figures.utilisation =
        rate / ceiling_of_run({.precision = is_wide ? Precision::fp32 : Precision::bf16});
  }
  return work;
}

}  // namespace twinstep

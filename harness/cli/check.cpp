#include "harness/cli/commands.h"
#include "harness/judge/judge.h"
#include "harness/result/result_json.h"
#include "harness/result/terminal.h"
#include "harness/scenario/model_config.h"
#include "harness/scenario/training_config.h"
#include "harness/timing/threads.h"
#include "harness/trace/trace.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

namespace twinstep {

CommandResult check_command(const Path& path) {
  at::set_num_threads(usable_cores());
  const Trace trace(path);
  const Subject& subject = trace.subject();
  ScenarioResult result{
      .name = trace.name(),
      .setup = fmt::format("{} {}, {}", name_of(subject.model.family), name_of(subject.precision),
                           name_of(subject.optimizer.algorithm)),
      .command = command_line({"check", path}),
      .resolved = {{"producer", trace.producer()},
                   {"precision", name_of(subject.precision)},
                   {"model", model_config_json(subject.model)},
                   {"loss", {{"weighting", name_of(subject.weighting)}}},
                   {"optimizer", optimizer_json(subject.optimizer)}},
      .notices = trace.notices()};

  Judge judge(subject);
  for (int64_t step = 1; step <= trace.steps(); ++step) {
    // Steps after a divergence are still read: bad input comes before a disagreement.
    const StepRecord record = trace.read_step(step);
    if (result.first_divergence) continue;
    show_progress(fmt::format("{}: judging step {} of {}", result.name, step, trace.steps()));
    result.add_step(record.summary, judge.judge(record));
  }
  result.totals = judge.progress();
  result.not_checked = judge.not_checked();
  clear_progress();
  fmt::print("{}", format_results({result}));
  return {result.exit_code, result_json({result})};
}

}  // namespace twinstep

#include "harness/result/train_result.h"

#include "harness/result/terminal.h"

#include <fmt/format.h>

namespace twinstep {

std::string format_training(const TrainResult& result) {
  const ScenarioResult& run = result.scenario;
  const Progress totals = run.totals.value_or(Progress{});
  if (!run.extra.value("finished", false)) {
    return fmt::format("{}: stopped and saved after step {} of {}\ngo on with: {}\n", run.name,
                       totals.steps, result.planned_steps, run.command);
  }
  const std::optional<double> loss = run.final_loss();
  return format_table({{"steps", with_commas(totals.steps)},
                       {"tokens", with_commas(totals.tokens)},
                       {"needed FLOPs", with_commas(totals.flops.needed.decimal())},
                       {"final loss", loss ? fmt::format("{:.4f}", *loss) : "-"},
                       {"weights_sha256", run.weights_sha256},
                       {"model", result.folder.string()}});
}

}  // namespace twinstep

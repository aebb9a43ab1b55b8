#include "harness/workflows/run.h"

#include "harness/workflows/twin_run.h"
#include "harness/io/errors.h"
#include "harness/cli/terminal_observer.h"
#include "harness/result/verdict_text.h"

namespace twinstep {

RunSet::RunSet(const RunOptions& options) : options_(options) {
  const std::vector<Path> paths =
      options.paths.empty() ? std::vector{builtin_scenarios("quick")} : options.paths;
  for (const Path& path : paths) {
    if (std::error_code error; !std::filesystem::is_directory(path, error)) {
      files_.push_back({path, true});
      continue;
    }
    const std::vector<Path> found = scenarios_in(path);
    if (found.empty()) throw InputError("{}: holds no .toml file; name a scenario", path.string());
    for (const Path& file : found) files_.push_back({file, false});
  }
  jobs_.reserve(files_.size());
  for (const File& file : files_) jobs_.emplace_back(file.path, options);
}

std::vector<ScenarioResult> RunSet::run() const {
  std::vector<ScenarioResult> results;
  for (size_t i = 0; i < jobs_.size(); ++i) {
    ScenarioResult& result = results.emplace_back(
        jobs_[i].blank_result(command_line({"run", file(i)}, options_.overrides)));
    if (const auto missing = jobs_[i].missing_device()) {
      result.reason = *missing;
      result.skipped = !files_[i].named;
      if (files_[i].named) result.exit_code = ExitCode::unfinished;
      continue;
    }
    result.attempt([&] {
      run_twins(jobs_[i], options_.min_time,
                fmt::format("[{}/{}] {}", i + 1, jobs_.size(), result.name), result);
    });
  }
  return results;
}

CommandResult run_command(const RunOptions& options) {
  std::vector<ScenarioResult> results = RunSet(options).run();
  clear_progress();
  fmt::print("{}", format_results(results));
  return verdicts(std::move(results));
}

}  // namespace twinstep

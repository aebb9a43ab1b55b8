#include "harness/workflows/run.h"

#include "harness/io/errors.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/targets.h"
#include "harness/workflows/twin_run.h"

namespace twinstep {

RunSet::RunSet(RunRequest request) : request_(std::move(request)) {
  const std::vector<Path> paths = request_.paths.empty()
                                      ? std::vector{builtin_scenarios(request_.builtin_set)}
                                      : request_.paths;
  for (const Path& path : paths) {
    if (std::error_code error; !std::filesystem::is_directory(path, error)) {
      files_.push_back({.path = path, .named = true});
      continue;
    }
    const std::vector<Path> found = scenarios_in(path);
    if (found.empty()) throw InputError("{}: holds no .toml file; name a scenario", path.string());
    for (const Path& file : found) files_.push_back({.path = file, .named = false});
  }
  jobs_.reserve(files_.size());
  for (const File& file : files_) require_targets(jobs_.emplace_back(file.path, request_));
}

std::vector<ScenarioResult> RunSet::run(Observer& observer) const {
  RankPool pool;
  std::vector<ScenarioResult> results;
  for (size_t i = 0; i < jobs_.size(); ++i) {
    ScenarioResult& result = results.emplace_back(
        jobs_[i].blank_result(command_line({"run", file(i)}, request_.overrides)));
    if (const auto missing = jobs_[i].missing_device()) {
      result.reason = *missing;
      result.skipped = !files_[i].named;
      if (files_[i].named) result.exit_code = ExitCode::unfinished;
      continue;
    }
    result.attempt([&] {
      run_twins(jobs_[i], pool, request_.min_time,
                fmt::format("[{}/{}] {}", i + 1, jobs_.size(), result.name), observer, result);
    });
    result.meet(request_.demands);
  }
  return results;
}

}  // namespace twinstep

#include "harness/cli/commands.h"
#include "harness/cli/twin_run.h"
#include "harness/contract/errors.h"
#include "harness/result/result_json.h"
#include "harness/result/terminal.h"

namespace twinstep {
namespace {

namespace fs = std::filesystem;

struct ScenarioFile {
  Path path;
  bool named;  // asked for by name, not found in a folder
};

std::vector<ScenarioFile> find_scenarios(std::vector<Path> paths) {
  if (paths.empty()) paths = {builtin_scenarios("quick")};
  std::vector<ScenarioFile> files;
  for (const Path& path : paths) {
    if (std::error_code error; !fs::is_directory(path, error)) {
      files.push_back({path, true});
      continue;
    }
    const std::vector<Path> found = scenarios_in(path);
    if (found.empty()) throw InputError("{}: holds no .toml file; name a scenario", path.string());
    for (const Path& file : found) files.push_back({file, false});
  }
  return files;
}

}  // namespace

CommandResult run_command(const RunOptions& options) {
  const std::vector<ScenarioFile> files = find_scenarios(options.paths);
  std::vector<Job> jobs;
  jobs.reserve(files.size());
  for (const ScenarioFile& file : files) jobs.emplace_back(file.path, options);

  std::vector<ScenarioResult> results;
  for (size_t i = 0; i < jobs.size(); ++i) {
    ScenarioResult& result = results.emplace_back(
        jobs[i].blank_result(command_line({"run", files[i].path}, options.overrides)));
    if (const auto missing = jobs[i].missing_device()) {
      result.reason = *missing;
      result.skipped = !files[i].named;
      if (files[i].named) result.exit_code = ExitCode::unfinished;
      continue;
    }
    try {
      run_twins(jobs[i], options.min_time,
                fmt::format("[{}/{}] {}", i + 1, jobs.size(), result.name), result);
    } catch (const InputError&) {
      throw;
    } catch (const std::exception& error) {
      result.stop(error);
    }
  }
  clear_progress();
  fmt::print("{}", format_results(results));
  return {exit_code_of(results), result_json(results)};
}

}  // namespace twinstep

#include "harness/workflows/judged_run.h"
#include "harness/io/errors.h"
#include "harness/cli/terminal_observer.h"
#include "harness/result/verdict_text.h"
#include "harness/input/scenario/toml_settings.h"
#include "harness/workflows/sweep/random_scenario.h"
#include "harness/workflows/sweep/shrink.h"

namespace twinstep {
namespace {

namespace fs = std::filesystem;

/// What the scenarios of one precision came to.
struct Tally {
  void add(const ScenarioResult& result) {
    ++scenarios;
    if (result.exit_code != ExitCode::ok) {
      ++failed;
      return;
    }
    with_not_checked += result.not_checked.empty() ? 0 : 1;
    for (const StepResult& step : result.steps) {
      comparisons += std::ssize(step.comparisons);
      undecided += std::ranges::count_if(step.comparisons, &Comparison::undecided);
    }
    if (const Comparison* closest = result.closest()) worst = std::max(worst, closest->ratio());
  }

  int64_t scenarios = 0;
  int64_t failed = 0;
  // Of those that passed.
  int64_t with_not_checked = 0;
  int64_t comparisons = 0;
  int64_t undecided = 0;
  double worst = 0;  // error over allowance
};

std::string share(int64_t part, int64_t whole) {
  if (whole == 0) return "-";
  return fmt::format("{:.1f}%", 100 * static_cast<double>(part) / static_cast<double>(whole));
}

std::optional<Stage> failing_stage(const ScenarioResult& result) {
  if (!result.first_divergence) return std::nullopt;
  return result.first_divergence->comparison.stage;
}

class Sweep {
 public:
  explicit Sweep(const SweepOptions& options) : options_(options) {
    if (std::error_code error;
        fs::exists(options.out, error) && !fs::is_directory(options.out, error)) {
      throw InputError("--out {}: that is a file; name a folder", options.out.string());
    }
  }

  CommandResult run() {
    for (int64_t number = 1; number <= options_.count; ++number) {
      name_ = fmt::format("sweep-{}-{}", options_.seed, number);
      progress_.update(fmt::format("scenario {} of {}", number, options_.count));
      const Json keys = next_valid();
      ScenarioResult result = judge(keys);
      tallies_[result.resolved["precision"]].add(result);
      if (result.exit_code == ExitCode::ok) {
        result.steps = {};  // of thousands of scenarios, they would fill gigabytes
        results_.push_back(std::move(result));
        continue;
      }
      results_.push_back(shrink_and_save(keys, result));
      if (!options_.fault.empty()) break;
    }
    clear_progress();
    print();
    CommandResult result = verdicts(results_);
    result.json["sweep"] = summary();
    return result;
  }

 private:
  Json pinned(Json keys) const {
    for (const std::string& assignment : options_.overrides) apply_override(keys, assignment);
    if (!options_.fault.empty()) keys["fault"] = options_.fault;
    return keys;
  }

  // A key that --set pins may not suit a draw, such as bf16 with an overflow.
  Json next_valid() {
    constexpr int kAttempts = 200;
    for (int attempt = 1;; ++attempt) {
      Json keys = pinned(random_scenario(options_.seed, draws_++));
      try {
        const Job checked(scenario_from_json(keys, "--set"));
        return keys;
      } catch (const InputError&) {
        if (attempt == kAttempts || options_.overrides.empty()) throw;
      }
    }
  }

  ScenarioResult judge(const Json& keys) {
    ScenarioResult result = judge_quickly(Job(scenario_from_json(keys, name_)), pool_, {},
                                          /*repeat_unrecorded=*/true);
    result.notices.clear();  // such as a glob that matches nothing: they are for a file's author
    return result;
  }

  ScenarioResult shrink_and_save(const Json& keys, ScenarioResult result) {
    int tries = 0;
    const ScenarioResult first = result;
    Json smallest = shrink(keys, [&](const Json& candidate) {
      if (nlohmann::json(pinned(candidate)) != nlohmann::json(candidate)) return false;
      progress_.update(fmt::format("{} fails; shrinking it, try {}", name_, ++tries));
      try {
        ScenarioResult smaller = judge(candidate);
        if (smaller.exit_code != first.exit_code ||
            failing_stage(smaller) != failing_stage(first)) {
          return false;
        }
        result = std::move(smaller);
        return true;
      } catch (const InputError&) {
        return false;
      }
    });
    for (const char* key : {"/model/path", "/data/path"}) {  // the file may lie in another folder
      const Json::json_pointer path(key);
      if (smallest.contains(path)) smallest[path] = result.resolved[path];
    }
    const Path file = save(to_toml(smallest));
    result.command = command_line({"run", file});
    result.extra["shrunk_scenario"] = file;
    return result;
  }

  // Never over a file that holds something else.
  Path save(const std::string& text) const {
    std::error_code ignored;  // writing then says why
    fs::create_directories(options_.out, ignored);
    Path file = options_.out / (name_ + ".toml");
    for (int copy = 2; fs::exists(file) && read_text(file) != text; ++copy) {
      file.replace_filename(fmt::format("{}.{}.toml", name_, copy));
    }
    write_atomically(file, {text});
    return file.lexically_normal();
  }

  Json summary() const {
    Json json{{"seed", options_.seed}, {"by_precision", Json::object()}};
    for (const auto& [precision, tally] : tallies_) {
      json["by_precision"][precision] = {{"scenarios", tally.scenarios},
                                         {"failed", tally.failed},
                                         {"with_not_checked", tally.with_not_checked},
                                         {"comparisons", tally.comparisons},
                                         {"comparisons_not_checked", tally.undecided},
                                         {"worst_ratio", tally.worst}};
    }
    return json;
  }

  void print() const {
    std::vector<std::vector<std::string>> rows{{"precision", "scenarios", "failed",
                                                "worst error/allowed", "comparisons not checked",
                                                "scenarios with any"}};
    for (const auto& [precision, tally] : tallies_) {
      rows.push_back({precision, with_commas(tally.scenarios), with_commas(tally.failed),
                      fmt::format("{:.2f}", tally.worst), share(tally.undecided, tally.comparisons),
                      share(tally.with_not_checked, tally.scenarios - tally.failed)});
    }
    fmt::print("{}", format_table(rows, {1, 2, 3, 4, 5}));
    int64_t failed = 0;
    for (const ScenarioResult& result : results_) {
      if (result.exit_code == ExitCode::ok) continue;
      ++failed;
      fmt::print("\n{} ({}), shrunk: {}\n{}\n  repeat: {}\n", result.name, result.verdict(),
                 result.setup,
                 result.first_divergence ? format_divergence(*result.first_divergence)
                                         : "  " + result.reason,
                 result.command);
    }
    fmt::print("\n{} passed, {} failed\n", std::ssize(results_) - failed, failed);
    if (failed == 0 && !options_.fault.empty()) {
      fmt::print("none of them met the trigger of {}; raise --count\n", options_.fault);
    }
  }

  const SweepOptions& options_;
  RankPool pool_;
  int64_t draws_ = 0;
  std::string name_;  // of the current scenario
  std::vector<ScenarioResult> results_;
  std::map<std::string, Tally> tallies_;
  ProgressLine progress_;
};

}  // namespace

CommandResult sweep_command(const SweepOptions& options) { return Sweep(options).run(); }

}  // namespace twinstep

#include "harness/workflows/sweep/sweep.h"

#include "harness/input/scenario/toml_settings.h"
#include "harness/io/errors.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/judged_run.h"
#include "harness/workflows/sweep/random_scenario.h"
#include "harness/workflows/sweep/shrink.h"
#include "harness/workflows/targets.h"

namespace twinstep {
namespace {

namespace fs = std::filesystem;

std::optional<Stage> failing_stage(const ScenarioResult& result) {
  if (!result.first_divergence) return std::nullopt;
  return result.first_divergence->comparison.stage;
}

class Sweep {
 public:
  Sweep(const SweepRequest& request, Observer& observer) : request_(request), progress_(observer) {
    if (std::error_code error;
        fs::exists(request.out, error) && !fs::is_directory(request.out, error)) {
      throw InputError("--out {}: that is a file; name a folder", request.out.string());
    }
  }

  SweepResult run() {
    SweepResult sweep{.seed = request_.seed, .fault = request_.fault};
    for (int64_t number = 1; number <= request_.count; ++number) {
      name_ = fmt::format("sweep-{}-{}", request_.seed, number);
      progress_.update(fmt::format("scenario {} of {}", number, request_.count));
      const Json keys = next_valid();
      ScenarioResult result = judge(keys);
      sweep.by_precision[result.resolved["precision"]].add(result);
      if (result.exit_code == ExitCode::ok) {
        result.steps = {};  // those of thousands of scenarios would fill gigabytes
        sweep.scenarios.push_back(std::move(result));
        continue;
      }
      sweep.scenarios.push_back(shrink_and_save(keys, result));
      if (!request_.fault.empty()) break;
    }
    return sweep;
  }

 private:
  Json pinned(Json keys) const {
    for (const std::string& assignment : request_.overrides) apply_override(keys, assignment);
    if (!request_.fault.empty()) keys["fault"] = request_.fault;
    return keys;
  }

  // A key that --set pins may not suit a draw, such as bf16 with an overflow. A draw without a
  // target is passed over, since `run` would refuse to repeat it.
  Json next_valid() {
    constexpr int kAttempts = 200;
    for (int attempt = 1;; ++attempt) {
      Json keys = pinned(random_scenario(request_.seed, draws_++));
      try {
        const Job job(scenario_from_json(keys, "--set"));
        if (attempt == kAttempts) require_targets(job);
        if (has_targets(job)) return keys;
      } catch (const InputError&) {
        if (attempt == kAttempts || request_.overrides.empty()) throw;
      }
    }
  }

  ScenarioResult judge(const Json& keys) {
    ScenarioResult result = judge_quickly(Job(scenario_from_json(keys, name_)), pool_, {},
                                          /*repeat=*/true);
    result.notices.clear();  // they advise a file's author, and a random scenario has none
    return result;
  }

  ScenarioResult shrink_and_save(const Json& keys, ScenarioResult result) {
    int tries = 0;
    const ScenarioResult first = result;
    Json smallest = shrink(keys, [&](const Json& candidate) {
      if (nlohmann::json(pinned(candidate)) != nlohmann::json(candidate)) return false;
      progress_.update(fmt::format("{} fails; shrinking it, try {}", name_, ++tries));
      try {
        if (!has_targets(Job(scenario_from_json(candidate, name_)))) return false;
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
    for (const char* key : {"/model/path", "/data/path"}) {  // absolute, for a file in any folder
      const Json::json_pointer path(key);
      if (smallest.contains(path)) smallest[path] = result.resolved[path];
    }
    const Path file = save(to_toml(smallest));
    result.command = command_line({"run", file});
    result.extra["shrunk_scenario"] = file;
    return result;
  }

  // A file of that name with other contents is kept, and this one gets a number.
  Path save(const std::string& text) const {
    std::error_code ignored;  // the write below reports a missing folder
    fs::create_directories(request_.out, ignored);
    Path file = request_.out / (name_ + ".toml");
    for (int copy = 2; fs::exists(file) && read_text(file) != text; ++copy) {
      file.replace_filename(fmt::format("{}.{}.toml", name_, copy));
    }
    write_atomically(file, {text});
    return file.lexically_normal();
  }

  const SweepRequest& request_;
  RankPool pool_;
  int64_t draws_ = 0;
  std::string name_;  // of the current scenario
  LoopProgress progress_;
};

}  // namespace

SweepResult run_sweep(const SweepRequest& request, Observer& observer) {
  return Sweep(request, observer).run();
}

}  // namespace twinstep

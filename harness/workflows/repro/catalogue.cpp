#include "harness/workflows/repro/catalogue.h"

#include "harness/io/errors.h"
#include "harness/io/spelling.h"
#include "harness/workflows/job.h"

#include <algorithm>

namespace twinstep {

Path bug_file(const std::string& name) {
  if (name.ends_with(".toml")) return name;
  std::vector<std::string> names;
  for (const char* purpose : {"bugs", "scripts", "probes"}) {
    for (const Path& file : scenarios_in(builtin_scenarios(purpose))) {
      if (file.stem() == name) return file;
      names.push_back(file.stem());
    }
  }
  throw InputError("there is no bug \"{}\"; did you mean {}? `repro --list` has them all", name,
                   nearest_name(name, names));
}

Scenario load_bug(const Path& file, const std::vector<std::string>& overrides) {
  Scenario scenario = load_scenario(file, overrides);
  if (!scenario.bug) {
    throw InputError("{}: has no [bug] table, which says where the bug must show; add one",
                     file.string());
  }
  if (!scenario.bug->script.empty()) {
    for (const std::string& each : overrides) {
      if (each.starts_with("bug.") || each.starts_with("seed=")) continue;
      throw InputError("--set {}: {} is a script, which takes only a seed", each, scenario.name);
    }
    return scenario;
  }
  if (scenario.fault.empty() && scenario.bug->not_applicable.empty())
    scenario.fault = scenario.name;
  const Job checked(scenario);  // throws on bad input
  return scenario;
}

std::vector<Scenario> load_all_bugs(const std::vector<std::string>& overrides) {
  std::vector<Scenario> bugs;
  std::exception_ptr first_error;
  std::vector<Path> files = scenarios_in(builtin_scenarios("bugs"));
  std::ranges::copy(scenarios_in(builtin_scenarios("scripts")), std::back_inserter(files));
  for (const Path& file : files) {
    try {
      bugs.push_back(load_bug(file, overrides));
    } catch (const InputError& error) {
      if (!first_error) first_error = std::current_exception();
      std::optional<Bug>& bug = bugs.emplace_back(load_bug(file, {})).bug;
      if (bug) bug->not_applicable = error.what();
    }
  }
  const auto bug_of = [](const Scenario& each) { return each.bug.value_or(Bug{}); };
  const auto runs = [&](const Scenario& each) { return bug_of(each).not_applicable.empty(); };
  if (first_error && std::ranges::none_of(bugs, runs)) std::rethrow_exception(first_error);
  std::ranges::stable_sort(bugs, {}, [&](const Scenario& each) { return bug_of(each).family; });
  return bugs;
}

std::vector<Scenario> load_catalogue() {
  std::vector<Scenario> scenarios = load_all_bugs({});
  for (const Path& file : scenarios_in(builtin_scenarios("probes"))) {
    scenarios.push_back(load_bug(file, {}));
  }
  return scenarios;
}

}  // namespace twinstep

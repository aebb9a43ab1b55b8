#include "harness/workflows/judged_run.h"
#include "harness/workflows/repro/reproduction.h"
#include "harness/io/errors.h"
#include "harness/cli/terminal_observer.h"
#include "harness/result/verdict_text.h"
#include "harness/io/spelling.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

Path file_of(const std::string& name) {
  if (name.ends_with(".toml")) return name;
  std::vector<std::string> names;
  for (const char* purpose : {"bugs", "probes"}) {
    for (const Path& file : scenarios_in(builtin_scenarios(purpose))) {
      if (file.stem() == name) return file;
      names.push_back(file.stem());
    }
  }
  throw InputError("there is no bug \"{}\"; did you mean {}? `repro --list` has them all", name,
                   nearest_name(name, names));
}

// With its fault in: the one of its own name, unless it names another.
Scenario load_bug(const Path& file, const std::vector<std::string>& overrides) {
  Scenario scenario = load_scenario(file, overrides);
  if (!scenario.bug) {
    throw InputError("{}: has no [bug] table, which says where the bug must show; add one",
                     file.string());
  }
  if (scenario.fault.empty() && scenario.bug->not_applicable.empty())
    scenario.fault = scenario.name;
  const Job checked(scenario);
  return scenario;
}

// Each bug, by family. One that the overrides do not suit, as bf16 does not an overflow, says so.
std::vector<Scenario> whole_catalogue(const std::vector<std::string>& overrides) {
  std::vector<Scenario> bugs;
  std::exception_ptr first_error;
  for (const Path& file : scenarios_in(builtin_scenarios("bugs"))) {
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

std::string format_entry(const Scenario& scenario, const Bug& bug) {
  std::string text = scenario.name + "\n" + wrapped(scenario.description, "  ");
  const auto add = [&](const std::string& label, const std::string& value) {
    if (!value.empty()) text += wrapped(value, fmt::format("  {:<10}", label));
  };
  add("trigger", bug.trigger);
  add("shows at", bug.not_applicable.empty() ? name_of(bug.stage) : "");
  add("not run", bug.not_applicable);
  add("source", bug.source);
  add("note", bug.note);
  return text;
}

CommandResult list_bugs() {
  std::vector<Scenario> scenarios = whole_catalogue({});
  for (const Path& file : scenarios_in(builtin_scenarios("probes")))
    scenarios.push_back(load_bug(file, {}));
  Json json{{"bugs", Json::array()}, {"probes", Json::array()}};
  std::string family;
  for (const Scenario& scenario : scenarios) {
    const Bug bug = scenario.bug.value_or(Bug{});
    if (std::exchange(family, bug.family) != family) fmt::print("== {} ==\n\n", family);
    fmt::print("{}\n", format_entry(scenario, bug));
    Json& entry = json[family == "probes" ? "probes" : "bugs"].emplace_back(
        Json{{"name", scenario.name}, {"mechanism", scenario.description}});
    entry.update(Json(bug));
  }
  fmt::print("To see one: {}\n", command_line({"repro", "NAME"}));
  return {ExitCode::ok, json};
}

std::string format_gap(std::optional<double> gap) {
  if (!gap) return "-";
  return std::isfinite(*gap) ? fmt::format("{:.3g}%", 100 * *gap) : "not finite";
}

std::string format_curves(const Reproduction& reproduction) {
  Table rows{{"  step"}, {"  fixed loss"}, {"  broken loss"}};
  for (size_t i = 0; i < reproduction.fixed.steps.size(); ++i) {
    const auto cell = [i](const ScenarioResult& run) {
      const auto loss = i < run.steps.size() ? run.steps[i].summary.loss : std::nullopt;
      return loss ? fmt::format("{:.4f}", *loss) : "-";
    };
    rows[0].push_back(std::to_string(i + 1));
    rows[1].push_back(cell(reproduction.fixed));
    rows[2].push_back(cell(reproduction.broken));
  }
  const std::optional<double> gap = reproduction.loss_gap();
  if (!gap || !std::isfinite(*gap)) return format_table(rows);
  return format_table(rows) + (*gap == 0
                                   ? "  the loss curve did not move at all\n"
                                   : "  the loss curve moved by at most " + format_gap(gap) + "\n");
}

std::string format_story(const Reproduction& reproduction) {
  std::string text = format_entry(reproduction.scenario, reproduction.bug);
  if (reproduction.seeds == 0) return text;
  for (const auto& [name, run] :
       {std::pair{"fixed", &reproduction.fixed}, {"broken", &reproduction.broken}}) {
    const Comparison* closest = run->closest();
    if (run->first_divergence) {
      text += fmt::format("\nThe {} trainer diverges:\n{}\n", name,
                          format_divergence(*run->first_divergence));
    } else if (run->exit_code == ExitCode::ok && closest != nullptr) {
      text += fmt::format(
          "\nThe {} trainer passes, with errors of at most {:.2f} of their allowance.\n", name,
          closest->ratio());
    }
  }
  if (reproduction.verdict_without_trigger) {
    text += fmt::format("\nWithout the trigger ({}), its verdict is: {}.\n",
                        fmt::join(reproduction.bug.hidden_by, " "),
                        *reproduction.verdict_without_trigger);
  }
  text += "\n" + format_curves(reproduction);
  if (reproduction.failure.empty()) return text;
  return text + fmt::format("\nNot reproduced: {}\n  repeat: {}\n", reproduction.failure,
                            reproduction.command);
}

std::vector<std::string> row_of(const Reproduction& reproduction) {
  const std::string& name = reproduction.scenario.name;
  if (reproduction.seeds == 0) return {name, "skipped"};
  const std::optional<Divergence>& divergence = reproduction.broken.first_divergence;
  const double ratio = divergence ? divergence->comparison.ratio() : 0;
  std::vector<std::string> row{
      name, reproduction.failure.empty() ? "reproduced" : "NOT REPRODUCED",
      divergence
          ? fmt::format("step {}, {}", divergence->step, name_of(divergence->comparison.stage))
          : "-",
      ratio > 1 && std::isfinite(ratio) ? fmt::format("{:.3g}", ratio) : "-",
      format_gap(reproduction.loss_gap())};
  if (reproduction.seeds > 1)
    row.push_back(fmt::format("{} of {}", reproduction.caught, reproduction.seeds));
  return row;
}

}  // namespace

CommandResult repro_command(const ReproOptions& options) {
  if (options.list) return list_bugs();
  std::vector<Scenario> bugs;
  std::vector<std::string> names = options.names;
  bugs.reserve(names.size());
  for (const std::string& name : names) bugs.push_back(load_bug(file_of(name), options.overrides));
  if (options.all) {
    bugs = whole_catalogue(options.overrides);
    std::erase_if(bugs, [](const Scenario& each) { return each.fault.empty(); });
    for (const Scenario& bug : bugs) names.push_back(bug.name);
  }

  RankPool pool;
  Table rows{{"name", "verdict", "first divergence", "error/allowed", "loss moved"}};
  if (options.seeds > 1) rows[0].emplace_back("caught");
  std::string stories;
  std::vector<ScenarioResult> results;
  std::map<std::string, int> counts;
  for (size_t i = 0; i < bugs.size(); ++i) {
    show_progress(fmt::format("[{}/{}] {}", i + 1, bugs.size(), bugs[i].name));
    Reproduction reproduction = reproduce(bugs[i], options.seeds, pool);
    std::vector<std::string> words{"repro", names[i]};
    if (options.seeds > 1) words.insert(words.end(), {"--seeds", std::to_string(options.seeds)});
    reproduction.command = command_line(words, options.overrides);
    if (options.overrides.empty() && options.seeds == 1 && !reproduction.bug.hidden_by.empty()) {
      const Job hidden(load_bug(bugs[i].file, reproduction.bug.hidden_by));
      reproduction.verdict_without_trigger = judge_quickly(hidden, pool, {}).verdict();
    }
    rows.push_back(row_of(reproduction));
    if (!options.all || !reproduction.failure.empty()) stories += format_story(reproduction) + "\n";
    ++counts[results.emplace_back(reproduction.result()).verdict()];
  }
  clear_progress();
  fmt::print("{}{}\n{} reproduced, {} not{}\n", stories, format_table(rows, {3, 4}), counts["pass"],
             counts["fail"] + counts["error"],
             counts["skipped"] > 0 ? fmt::format(", {} skipped", counts["skipped"]) : "");
  return verdicts(std::move(results));
}

}  // namespace twinstep

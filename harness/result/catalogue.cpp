#include "harness/result/catalogue.h"

#include "harness/result/terminal.h"

#include <fmt/format.h>

namespace twinstep {

bool is_imitated(const Bug& bug) { return bug.note.starts_with("Imitated:"); }

void to_json(Json& json, const Bug& bug) {
  json = {
      {"family", bug.family}, {"source", bug.source}, {"trigger", bug.trigger}, {"note", bug.note}};
  if (!bug.script.empty()) json.update({{"script", bug.script}, {"against", name_of(bug.against)}});
  if (bug.module)
    json.update({{"module", bug.module->name}, {"direction", name_of(bug.module->direction)}});
  if (!bug.not_applicable.empty()) {
    json["not_applicable"] = bug.not_applicable;
    return;
  }
  json.update({{"stage", name_of(bug.stage)},
               {"step", bug.step ? Json(*bug.step) : Json()},
               {"says", bug.says},
               {"imitated", is_imitated(bug)},
               {"hidden_by", bug.hidden_by}});
}

Json catalogue_json(const std::vector<Scenario>& catalogue) {
  Json json{{"bugs", Json::array()}, {"probes", Json::array()}};
  for (const Scenario& scenario : catalogue) {
    const Bug bug = scenario.bug.value_or(Bug{});
    Json& entry = json[bug.family == "probes" ? "probes" : "bugs"].emplace_back(
        Json{{"name", scenario.name}, {"mechanism", scenario.description}});
    entry.update(Json(bug));
  }
  return json;
}

std::string format_bug(const Scenario& scenario) {
  const Bug bug = scenario.bug.value_or(Bug{});
  std::string text = scenario.name + "\n" + wrapped(scenario.description, "  ");
  const auto add = [&](const std::string& label, const std::string& value) {
    if (!value.empty()) text += wrapped(value, fmt::format("  {:<10}", label));
  };
  add("trigger", bug.trigger);
  add("shows at", bug.not_applicable.empty() ? name_of(bug.stage) : "");
  add("not run", bug.not_applicable);
  add("script", bug.script);
  add("source", bug.source);
  add("note", bug.note);
  return text;
}

std::string format_catalogue(const std::vector<Scenario>& catalogue) {
  std::string text;
  std::string family;
  for (const Scenario& scenario : catalogue) {
    const Bug bug = scenario.bug.value_or(Bug{});
    if (std::exchange(family, bug.family) != family) text += fmt::format("== {} ==\n\n", family);
    text += format_bug(scenario) + "\n";
  }
  return text;
}

}  // namespace twinstep

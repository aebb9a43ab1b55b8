#include "harness/input/trace/loop_json.h"

#include "harness/input/trace/trace.h"

namespace twinstep {

std::vector<double> read_doubles(Settings& table, const std::string& key) {
  std::vector<double> numbers;
  Settings list = table.array(key);
  for (size_t i = 1; i <= list.json().size(); ++i)
    numbers.push_back(reported_number(list, std::to_string(i)).value_or(0));
  return numbers;
}

std::vector<LossTerm> read_terms(Settings& table) {
  std::vector<LossTerm> terms;
  Settings list = table.array("terms");
  for (size_t i = 1; i <= list.json().size(); ++i) {
    Settings each = list.table(std::to_string(i));
    LossTerm& term = terms.emplace_back(
        LossTerm{.place = each.text("place").value_or(""),
                 .name = each.text("name").value_or("the loss"),
                 .rank = each.integer("rank", 0, kMaxCount).value_or(0),
                 .reduction = each.choice<Reduction>("reduction").value_or(Reduction::other),
                 .weight = reported_number(each, "weight").value_or(0),
                 .count = reported_number(each, "count").value_or(0),
                 .stated_count = reported_number(each, "stated_count").value_or(0),
                 .per_example = reported_number(each, "per_example").value_or(1),
                 .examples = each.integer("examples", 0, INT64_MAX).value_or(0),
                 .factors = read_doubles(each, "factors"),
                 .divisors = read_doubles(each, "divisors"),
                 .computed = each.boolean("computed").value_or(false),
                 .alone = each.boolean("alone").value_or(false),
                 .kept = each.boolean("kept").value_or(false),
                 .lost = each.integer("lost", 0, kMaxCount).value_or(0),
                 .roundoff = each.number("roundoff", kBelowOne).value_or(0)});
    Settings counts = each.table("other_counts");
    for (const auto& [name, value] : counts.json().items())
      term.other_counts[name] = reported_number(counts, name).value_or(0);
  }
  return terms;
}

std::vector<GradientChange> read_changes(Settings& table) {
  std::vector<GradientChange> changes;
  Settings list = table.array("changes");
  for (size_t i = 1; i <= list.json().size(); ++i) {
    Settings each = list.table(std::to_string(i));
    changes.push_back({.kind = each.choice<ChangeKind>("kind").value_or(ChangeKind::unseen),
                       .parameters = each.texts("parameters"),
                       .factor = reported_number(each, "factor").value_or(1),
                       .after_clipping = each.boolean("after_clipping").value_or(false)});
  }
  return changes;
}

}  // namespace twinstep

// What taps add to the stages `loss` and `gradient`.

#include "harness/judge/judge.h"
#include "harness/judge/modules/module_check.h"
#include "harness/judge/modules/shared_work.h"

#include <fmt/format.h>

namespace twinstep {

void Judge::add_modules(const StepRecord& record, Comparisons& all) {
  std::vector<ModuleMeasure> measures = record.modules;
  for (const std::string& name : remove_shared_work(measures)) {
    notices_.insert(
        fmt::format("within {}, modules share their work in another way than the plain ones, so "
                    "those were not judged singly",
                    name.empty() ? "the model" : name));
  }
  for (const ModuleMeasure& each : measures) {
    if (record.sample && each.method != Method::first_pass)
      coverage_.see_link(compare_as_a_whole(each));
  }
  measures = worst_of_each_module(measures);
  const bool whole_passes = all_pass(all);
  // In fp32 the whole is as sharp as its modules, which then only say where it went wrong. But
  // where the loss is taken as written, only they show a wrong output. A sampled step has no whole.
  std::erase_if(measures, [&](const ModuleMeasure& each) {
    const bool only_names =
        !record.sample && !subject_.is_narrow() &&
        (record.observed.objective != Oracle::own || each.direction == Direction::backward);
    const bool decides = each.decides && !(only_names && each.method == Method::plain_code);
    return whole_passes && !decides && !compare_module(each).passes();
  });

  const Comparison whole = whole_passes ? Comparison{} : *most_telling(all);
  for (const ModuleMeasure& measure : measures) {
    Comparison& each = all.emplace_back(compare_module(measure));
    if (measure.method == Method::finite_differences && measure.decides && each.size > 0 &&
        each.passes())
      coverage_.coarsen(measure.quantity, std::min((each.allowed + each.error) / each.size, 1.0));
    if (record.sample && !each.tokens.empty()) each.tokens = describe_sampled_tokens(measure);
    if (each.passes() || whole_passes) continue;
    // A recorded loss is judged after the gradient.
    if (!script_ || each.stage > whole.stage) each.stage = whole.stage;
    if (!whole.hint.empty()) each.hint += (each.hint.empty() ? "" : "; ") + whole.hint;
  }
}

}  // namespace twinstep

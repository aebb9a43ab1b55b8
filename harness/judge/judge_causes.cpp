// The laws, which need no oracle (docs/reference/causes.md); and what is said of a failure's cause.

#include "harness/judge/judge.h"
#include "harness/judge/noise/allowance.h"
#include "harness/spec/warning_text.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

Comparison compare_law(const Law& law) {
  return {.stage = law.stage,
          .tensor = law.tensor,
          .quantity = law.quantity,
          .error = law.error,
          .allowed = kNoiseMultiple * law.noise,
          .size = law.size,
          .hint = law.hint,
          .module = law.module,
          .cause = law.cause,
          .site = law.site};
}

constexpr const char* kStale =
    "the gradient of the last update was not zeroed, and this step's was added to it";
constexpr const char* kClippedMidway =
    "the gradient is clipped between the micro-batches of a step, before it is whole";

bool is_of_the_passes(const Comparison& each) {
  return each.stage == Stage::loss || each.stage == Stage::gradient;
}

std::optional<Cause> cause_by_place(const Comparison& failure, const StepRecord& record) {
  if (record.unbroken) return Cause::state_not_restored;
  if (const auto& module = failure.module)
    return module->direction == Direction::forward ? Cause::wrong_forward : Cause::wrong_backward;
  if (failure.stage == Stage::start) return Cause::state_changed;
  if (failure.stage == Stage::data) return Cause::data_differs;
  return failure.stage == Stage::grad_norm ? std::optional(Cause::wrong_norm) : std::nullopt;
}

std::vector<std::string> ways_to_simplify(const StepRecord& record, const Subject& subject) {
  std::vector<std::string> ways;
  if (record.ranks.value_or(1) > 1) ways.emplace_back("one rank");
  if (record.micro_batches.value_or(1) > 1) ways.emplace_back("one micro-batch");
  if (record.observed.packed || !record.rows.empty()) ways.emplace_back("no packing");
  if (subject.is_narrow()) ways.emplace_back("fp32");
  return ways;
}

}  // namespace

void Judge::add_laws(const StepRecord& record, Comparisons& all) {
  if (record.observed.stale && declared_.accepted.contains(Cause::stale_gradient))
    note_accepted({.hint = kStale, .cause = Cause::stale_gradient});
  for (const Law& law : record.observed.laws) {
    Comparison failure = compare_law(law);
    if (failure.passes()) continue;
    if (law.cause == Cause::not_finite) {  // it only places a failure: the script may mend a NaN
      if (all_pass(all)) continue;
      std::erase_if(all, [](const Comparison& each) { return !each.passes(); });
    }
    // An oracle that keeps documents apart has met the leak already, and may have placed it better.
    if (law.cause == Cause::crosses_documents || law.cause == Cause::sees_future)
      add_hint(all, "", law.cause);
    if (law.cause != Cause::not_finite && declared_.accepted.contains(law.cause)) {
      note_accepted(failure);
    } else {
      all.push_back(std::move(failure));
    }
  }
}

void Judge::explain(const StepRecord& record, Comparisons& all) const {
  const Observed& observed = record.observed;
  const bool stale = observed.stale && !declared_.accepted.contains(Cause::stale_gradient);
  for (Comparison& each : all) {
    if (each.passes()) continue;
    // What the loop was seen to do tells more than the numbers.
    if (each.stage == Stage::gradient && !each.module && each.cause != Cause::not_finite) {
      if (observed.clipped_midway)
        std::tie(each.cause, each.hint) = std::pair{Cause::wrong_clipping, kClippedMidway};
      if (stale) std::tie(each.cause, each.hint) = std::pair{Cause::stale_gradient, kStale};
    }
    if (!each.cause) each.cause = cause_by_place(each, record);
    if (is_of_the_passes(each)) each.simpler = ways_to_simplify(record, subject_);
    if (!each.site.empty() || each.module || record.unbroken) continue;
    if (is_of_the_passes(each)) each.site = observed.backward_site;
    if (each.stage == Stage::update || each.stage == Stage::state) each.site = observed.update_site;
  }
  // The whole model is wrong because its module is.
  if (const Comparison* first = most_telling(all); first->module) add_hint(all, "", first->cause);
}

void Judge::note_accepted(const Comparison& failure) {
  if (!failure.cause || !accepted_so_far_.insert(*failure.cause).second) return;
  notices_.insert(fmt::format("accepted {}{}{}", name_of(*failure.cause),
                              failure.hint.empty() ? "" : ": ", failure.hint));
}

std::set<std::string> Judge::notices() const {
  std::vector<Warning> accepted = warnings_.all();
  std::erase_if(accepted, [&](const Warning& each) { return !is_accepted(each); });
  std::set<std::string> all = notices_;
  for (const std::string& line : lines_of(accepted)) all.insert("accepted the warning: " + line);
  return all;
}

bool Judge::is_accepted(const Warning& warning) const {
  return warning.cause && declared_.accepted.contains(*warning.cause);
}

void Judge::set_accepted_aside(Comparisons& all) {
  std::erase_if(all, [&](const Comparison& each) {
    if (each.passes() || !each.cause || !declared_.accepted.contains(*each.cause)) return false;
    note_accepted(each);
    if (each.module && each.cause != Cause::not_finite) return true;
    if (each.stage == Stage::gradient && each.cause == Cause::no_gradient && !each.tensor.empty()) {
      coverage_.leave_out(each.tensor, each.size);
    } else {
      coverage_.leave_undecided(each.stage,
                                fmt::format("{} is accepted, and would hide any other fault there",
                                            name_of(*each.cause)));
    }
    return true;
  });
}

}  // namespace twinstep

#include "harness/judge/watch/explanation.h"

#include <fmt/format.h>

#include <cmath>

namespace twinstep {
namespace {

constexpr double kOutstandingPull = 2;
constexpr double kOtherScale = 3;  // a script may divide by its count of tokens after backward
// A gradient repeats within this many roundings. Sums on a GPU or over ranks may change their
// order.
constexpr double kRoundings = 64;
// It is called wrong only far beyond that, since the step is an unusual one.
constexpr double kPlainlyOther = 0.25;

std::string describe_example(const Repetition& found) {
  std::string text = fmt::format("example {}", found.example.value_or(0));
  if (found.micro_batch > 0) text += fmt::format(" of micro-batch {}", found.micro_batch);
  return found.rank ? fmt::format("{} on rank {}", text, *found.rank) : text;
}

std::string name_of_module(const std::string& path) {
  return path.empty() ? "the model's outermost module" : "module " + path;
}

void add_origin(Incident& incident, const Repetition& found) {
  std::string text = found.origin;
  if (found.module) text = fmt::format("it begins in {}: {}", name_of_module(*found.module), text);
  if (found.micro_batch > 0) text += fmt::format(" of micro-batch {}", found.micro_batch);
  if (found.rank) text += fmt::format(" on rank {}", *found.rank);
  incident.findings.push_back(text);
  incident.module = found.module;
  incident.example = found.example;
  incident.site = found.site;
}

double noise_of(const Repetition& each) { return kRoundings * each.roundoff; }

bool repeats(const Repetition& each) {
  return each.obstacle.empty() && each.residual <= std::min(noise_of(each), kPlainlyOther / 4);
}

std::string find_fault(const Repetition& found, const Repetition& control) {
  if (!(found.residual < kPlainlyOther))
    return "its passes give another gradient when they are run again, most of all in " +
           found.tensor;
  const double factor = found.factor / control.factor;
  if (std::abs(std::log(factor)) < std::log(kOtherScale)) return "";
  return fmt::format("its gradient is {:.3g} times what its passes give again", factor);
}

}  // namespace

bool is_unexplained(const Incident& incident) {
  return incident.cause == Cause::loss_jump || incident.cause == Cause::gradient_jump ||
         incident.cause == Cause::update_jump;
}

void explain_by_repetition(Incident& incident, const Repetition& repetition,
                           const std::optional<Repetition>& control) {
  if (!repetition.origin.empty()) {
    add_origin(incident, repetition);
    return;
  }
  const bool is_comparable = repetition.obstacle.empty() && control && repeats(*control);
  if (const std::string fault = is_comparable ? find_fault(repetition, *control) : "";
      !fault.empty()) {
    incident.findings.push_back(fault);
    incident.computed_rightly = false;
    if (is_unexplained(incident) || incident.cause == Cause::not_finite)
      incident.cause = Cause::wrong_computation;
    return;
  }
  if (repetition.example && repetition.pull >= kOutstandingPull && is_unexplained(incident)) {
    incident.cause = Cause::bad_data;
    incident.example = repetition.example;
    incident.findings.push_back(
        fmt::format("the gradient of {} is {:.3g} times as large as that of all others together",
                    describe_example(repetition), repetition.pull));
  }
  if (is_comparable && repeats(repetition)) {
    vouch_for(incident, "its gradient comes out the same when it is computed again");
  } else if (!repetition.obstacle.empty()) {
    incident.findings.push_back("its gradient was not computed again, since " +
                                repetition.obstacle);
  }
}

void explain_by_recovery(Incident& incident) {
  if (incident.cause != Cause::loss_jump) return;
  incident.cause = Cause::bad_data;
  incident.findings.emplace_back("the next loss is as before, so it comes from this step's batch");
}

void explain_by_failure(Incident& incident, int64_t step, const Comparison& failure) {
  std::string text =
      fmt::format("step {} is computed wrongly, at the stage {}", step, name_of(failure.stage));
  if (failure.module) {
    text += fmt::format(", in the {} of {}", name_of(failure.module->direction),
                        name_of_module(failure.module->name));
    incident.module = failure.module->name;
  } else if (!failure.tensor.empty()) {
    text += ", in " + failure.tensor;
  }
  incident.findings.push_back(failure.hint.empty() ? text : text + ": " + failure.hint);
  if (is_unexplained(incident) || incident.cause == Cause::wrong_computation ||
      incident.cause == Cause::bad_data)
    incident.cause = failure.cause.value_or(Cause::wrong_computation);
  incident.site = failure.site;
  incident.computed_rightly = false;
}

void vouch_for(Incident& incident, std::string finding) {
  incident.findings.push_back(std::move(finding));
  incident.computed_rightly = incident.computed_rightly.value_or(true);
}

}  // namespace twinstep

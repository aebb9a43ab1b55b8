#include "harness/workflows/check/trace_check.h"

#include "harness/input/scenario/training_config.h"
#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/io/safetensors.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/exact.h"
#include "harness/spec/families/model_config.h"
#include "harness/timing/threads.h"

#include <c10/util/accumulate.h>

namespace twinstep {
namespace {

constexpr int64_t kStepsInDetail = 20;
// A step's tensors, its plain runs or base's, and the update in fp64.
constexpr double kTraceBytesPerParameter = 140;

/// The runs in a trace, and the script itself if it is paused after that step. Its answers are
/// stored in the trace too.
class ScriptReplayer : public StoredReplayer {
 public:
  ScriptReplayer(const Trace& trace, const StepRecord& record, const AskForRun& ask)
      : StoredReplayer(record.plain_runs, record.plain_updates),
        trace_(trace),
        record_(record),
        ask_(ask) {}

  Samples samples(Link link) const override {
    const size_t stored = StoredReplayer::samples(link).at_hand;
    if (link != Link::gradient || !trace_.has_operators()) return {stored, stored, stored};
    // As few as a paused script is asked for, so that both give the same verdict.
    const size_t most = stored + (ask_ ? record_.observed.further_runs : 0);
    return {std::min<size_t>(stored, 1), most, most};
  }

  PlainRun replay(Link link, size_t run) override {
    if (run <= StoredReplayer::samples(link).at_hand) return StoredReplayer::replay(link, run);
    ask_(run);
    const TensorMap answer =
        SafetensorsFile(trace_.answer_file(record_.summary.step, run)).read_all();
    return {with_prefix(answer, fmt::format("plain{}_loss_terms", run)).at(""),
            with_prefix(answer, fmt::format("plain{}_grad/", run))};
  }

 private:
  const Trace& trace_;
  const StepRecord& record_;
  const AskForRun& ask_;
};

ScenarioResult blank_result(const Trace& trace) {
  const Subject& subject = trace.subject();
  const std::string precision = subject.tf32 ? "tf32" : name_of(subject.precision);
  const Json model =
      subject.knows_model ? model_config_json(subject.model) : Json{{"model_type", "other"}};
  Json optimizer{{"name", "other"}};
  if (subject.knows_optimizer) {
    optimizer = subject.optimizer.algorithm <= Algorithm::adamw ? optimizer_json(subject.optimizer)
                                                                : trace.optimizer();
  }
  return {.name = trace.name(),
          .setup = trace.setup().value_or(fmt::format("{} {}, {}", model.value("model_type", ""),
                                                      precision, optimizer.value("name", ""))),
          .resolved = {{"producer", trace.producer()},
                       {"precision", precision},
                       {"model", model},
                       {"loss", objective_json(subject.objective)},
                       {"optimizer", optimizer}},
          .notices = trace.notices(),
          .tested = trace.tested()};
}

// So that a long trace's result stays small.
void keep_the_worst_of_each_stage(Comparisons& comparisons) {
  std::ranges::stable_sort(
      comparisons, {}, [](const Comparison& each) { return std::pair{each.stage, -each.ratio()}; });
  const auto later = std::ranges::unique(comparisons, {}, &Comparison::stage);
  comparisons = Comparisons(comparisons.begin(), later.begin());
}

// The step of the unbroken run that began from the nearest weights. At a rate of 0 several did, and
// then the optimizer's count decides. One past the last stands for the weights that it ended on.
int64_t step_resumed_at(const Trace& unbroken, const StepRecord& resumed) {
  std::vector<std::tuple<double, int64_t, int64_t>> candidates;
  for (int64_t step = unbroken.first_step(); step <= unbroken.steps(); ++step) {
    const StepRecord record = unbroken.read_step(step);
    const auto add = [&](int64_t number, const TensorMap& weights) {
      candidates.emplace_back(
          distance(only(weights, unbroken.subject().trained), resumed.before.weights),
          std::abs(number - resumed.summary.step), number);
    };
    add(step, record.before.weights);
    if (step == unbroken.steps()) add(step + 1, record.after.weights);
  }
  return std::get<2>(std::ranges::min(candidates));
}

// Empty if that step shows a checkpoint, and has a twin.
std::string why_not_a_resume(const Trace& unbroken, int64_t step, const StepRecord& resumed) {
  if (step > unbroken.steps())
    return "it resumes after the last recorded update; resume from an earlier checkpoint";
  if (step > unbroken.first_step()) return "";
  const TensorMap weights =
      only(unbroken.read_step(step).before.weights, unbroken.subject().trained);
  const bool same = distance(weights, resumed.before.weights) == 0;
  if (step > 1) return same ? "" : "it resumes before the first recorded update; lower --skip";
  // With the first weights and a later optimizer state, it has loaded half of a checkpoint.
  if (resumed.summary.step > 1) return "";
  return fmt::format(
      "the second command starts afresh; let the first save before its update {}, or raise --steps "
      "or --skip",
      unbroken.steps());
}

void judge_resume(const Trace& unbroken, const Declared& declared, ScenarioResult& result) {
  const Trace resumed(unbroken.folder() / kResumedTrace);
  const auto shape_of = [](const Parameter& each) { return std::pair{each.name, each.shape}; };
  if (!std::ranges::equal(resumed.subject().trained, unbroken.subject().trained, {}, shape_of,
                          shape_of)) {
    result.diverge(resumed.first_step(),
                   unusable(Stage::start, "weights", "the resumed run trains other tensors"));
    return;
  }
  const StepRecord first = resumed.read_step(resumed.first_step());
  const int64_t begin = step_resumed_at(unbroken, first);
  if (const std::string reason = why_not_a_resume(unbroken, begin, first); !reason.empty()) {
    Coverage nothing;
    for (const Stage stage : resume_stages()) nothing.leave_undecided(stage, reason);
    result.assurance = nothing.assurance();
    result.add_unjudged_step(first.summary);
    return;
  }
  result.notices.push_back(fmt::format("it resumes after update {}", begin - 1));
  Judge judge(unbroken.subject(), {.accepted = declared.accepted});
  const int64_t offset = resumed.first_step() - begin;
  for (int64_t step = begin; step <= unbroken.steps(); ++step) {
    if (step + offset > resumed.steps()) {
      result.notices.push_back(fmt::format("the resumed run ends before update {}", step));
      break;
    }
    StepRecord twin = unbroken.read_step(step);
    if (step == begin && step > unbroken.first_step())
      twin.before.slots = unbroken.read_step(step - 1).after.slots;
    StepRecord record = resumed.read_step(step + offset);
    record.summary.step = step;
    record.unbroken = std::make_shared<StepRecord>(std::move(twin));
    if (!result.add_step(record.summary, judge.judge(record))) break;
  }
  result.assurance = judge.assurance();
  std::ranges::copy(judge.notices(), std::back_inserter(result.notices));
}

Declared with_accepted(const Trace& trace, const Demands& demands) {
  Declared declared = trace.declared();
  declared.accepted = trace.demands().accepted;
  declared.accepted.insert(demands.accepted.begin(), demands.accepted.end());
  return declared;
}

}  // namespace

TraceCheck::TraceCheck(const Path& folder, Demands demands)
    : trace_(folder),
      demands_(std::move(demands)),
      judge_(trace_.subject(), with_accepted(trace_, demands_)),
      result_(blank_result(trace_)),
      next_step_(trace_.first_step()) {
  use_threads(usable_cores());
  if (!demands_.required) demands_.required = trace_.demands().required;
  demands_.defined.insert(trace_.demands().defined.begin(), trace_.demands().defined.end());
  demands_.strict = demands_.strict || trace_.demands().strict;
}

bool TraceCheck::has_next_step() const {
  return std::filesystem::exists(trace_.step_file(next_step_, "json"));
}

void TraceCheck::within_memory(const std::function<void()>& work) const {
  try {
    work();
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    double bytes = bytes_at_start_;
    for (const Parameter& each : trace_.subject().trained)
      bytes += kTraceBytesPerParameter * static_cast<double>(c10::multiply_integers(each.shape));
    throw RunError("{}", describe_memory_need("judging a step", bytes));
  }
}

bool TraceCheck::judge_next_step(const AskForRun& ask) {
  bool passes = false;
  within_memory([&] {
    // Steps after a divergence are still read: bad input comes before a disagreement.
    const StepRecord record = trace_.read_step(next_step_++);
    passes = !result_.first_divergence && judge_step(record, ask);
  });
  return passes;
}

bool TraceCheck::judge_step(const StepRecord& record, const AskForRun& ask) {
  ScriptReplayer script(trace_, record, ask);
  Comparisons comparisons = judge_.judge(record, &script);
  // A step in which nothing was compared fails, unless a required stage can say so better.
  if (comparisons.empty() && demands_.required) {
    result_.add_unjudged_step(record.summary);
    return true;
  }
  const bool passes = result_.add_step(record.summary, std::move(comparisons));
  if (passes && std::ssize(result_.steps) > kStepsInDetail)
    keep_the_worst_of_each_stage(result_.steps.back().comparisons);
  return passes;
}

void TraceCheck::remove_last_step() const {
  std::filesystem::remove(trace_.step_file(next_step_ - 1, "safetensors"));
  for (size_t run = 2; std::filesystem::remove(trace_.answer_file(next_step_ - 1, run));) ++run;
}

ScenarioResult TraceCheck::finish(Observer& observer) {
  if (trace_.against() == Against::resume) {
    within_memory([&] { judge_resume(trace_, with_accepted(trace_, demands_), result_); });
  } else {
    for (LoopProgress progress(observer); has_next_step(); judge_next_step())
      progress.update(
          fmt::format("judging step {} of {}", next_step_, std::max(next_step_, trace_.steps())));
    result_.totals = judge_.progress();
    result_.assurance = judge_.assurance();
    // The recorder may have added one since.
    std::set<std::string> notices = judge_.notices();
    for (const std::string& notice :
         trace_.read_step_without_tensors(next_step_ - 1).observed.notices)
      notices.insert(notice);
    std::ranges::copy(notices, std::back_inserter(result_.notices));
  }
  result_.meet(demands_);
  return result_;
}

}  // namespace twinstep

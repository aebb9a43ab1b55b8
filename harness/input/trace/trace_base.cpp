// The runs of a base script, which lie in folders of head's trace.

#include "harness/input/trace/loop_json.h"
#include "harness/input/trace/module_json.h"
#include "harness/input/trace/released_changes.h"
#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/io/safetensors.h"

namespace twinstep {
namespace {

template <typename Number>
std::vector<Number> read_numbers(Settings& table, const std::string& key) {
  const Json values = table.raw(key);
  const auto is_number = [](const Json& each) { return each.is_number(); };
  if (!values.is_null() && (!values.is_array() || !std::ranges::all_of(values, is_number)))
    table.expect(key, "an array of numbers");
  return values.is_null() ? std::vector<Number>() : values.get<std::vector<Number>>();
}

Path with_extension(Path stem, const char* extension) { return stem.replace_extension(extension); }

}  // namespace

Path base_run_folder(const Path& trace, size_t run) { return trace / fmt::format("base{}", run); }

Path base_failure_file(const Path& trace) { return trace / "base-failure.json"; }

ScriptAccount read_account(Settings& table) {
  ScriptAccount account{.backward_loss = reported_number(table, "backward_loss"),
                        .draws = table.text("draws").value_or(""),
                        .sampled = table.boolean("sampled").value_or(false),
                        .on_gpu = table.boolean("on_gpu").value_or(false)};
  Settings examples = table.array("examples");
  for (size_t i = 1; i <= examples.json().size(); ++i) {
    Settings each = examples.table(std::to_string(i));
    account.examples.push_back({.tokens = read_numbers<int64_t>(each, "tokens"),
                                .targets = each.integer("targets", 0, kMaxCount),
                                .size = each.integer("size", 0, INT64_MAX).value_or(0),
                                .sketch = read_numbers<double>(each, "sketch"),
                                .rank = each.integer("rank", 0, kMaxCount).value_or(0)});
  }
  Settings settings = table.table("settings");
  for (const auto& [name, value] : settings.json().items())
    account.settings[name] = settings.table(name).json();
  Settings state = table.table("state");
  for (const auto& [name, value] : state.json().items()) {
    Settings each = state.table(name);
    account.state[name] = {.sketch = read_numbers<double>(each, "sketch"),
                           .size = each.number("size", kNotNegative).value_or(0),
                           .moves = each.boolean("moves").value_or(false)};
  }
  return account;
}

BaseStep Trace::read_base_step(StepRecord& record) const {
  const auto file_of = [&](size_t run) {
    return base_run_folder(folder_, run) / step_file(record.summary.step, "json").filename();
  };
  if (std::filesystem::exists(base_failure_file(folder_))) {
    return {.failure = read_trace_settings(base_failure_file(folder_)).text("reason").value_or("")};
  }
  if (!std::filesystem::exists(file_of(0)) || !std::filesystem::exists(file_of(1))) {
    const int64_t taken = record.summary.step - first_step();
    return {.failure = taken == 0 ? "the trace lacks base's runs; check again with --base"
                                  : fmt::format("base ended after {0} of head's updates; if that "
                                                "is meant, check with --steps {0}",
                                                taken)};
  }
  Settings table = read_trace_settings(file_of(0));
  BaseStep base{.account = read_account(table),
                .micro_batches = table.integer("micro_batches", 0, kMaxCount).value_or(1),
                .changes = read_changes(table),
                .clip_thresholds = read_numbers<double>(table, "clip_thresholds"),
                .frozen_in_head = table.texts("frozen_in_head"),
                .gradient_excuse = table.text("gradient_excuse").value_or(""),
                .update_excuse = table.text("update_excuse").value_or("")};
  for (const std::string& each : table.texts("notices")) record.observed.notices.push_back(each);
  for (const std::string& each : table.texts("warnings"))
    record.observed.warnings.push_back({"", each});
  Settings as_written = read_trace_settings(file_of(1));
  const SafetensorsFile file(with_extension(file_of(1), "safetensors"));
  TensorMap tokens;
  for (const auto& [name, shape] : file.shapes()) {
    if (name.starts_with(kTokensPrefix)) tokens[name] = file.read(name);
  }
  const std::vector<ModuleMeasure> modules = read_modules(as_written, tokens);
  record.modules.insert(record.modules.begin(), modules.begin(), modules.end());
  std::ranges::move(read_laws(as_written), std::back_inserter(record.observed.laws));
  for (const std::string& each : as_written.texts("module_notices"))
    record.observed.notices.push_back(each);
  for (size_t run = 0; std::filesystem::exists(file_of(run)); ++run)
    base.runs.push_back(read_base_run(file_of(run)));
  if (!has_operators_) {
    base.changes =
        infer_changes(base.runs[0].raw_gradient, base.runs[0].gradient, record.after.weights,
                      table.integer("edits", 0, kMaxCount).value_or(0));
  }
  return base;
}

BaseRun Trace::read_base_run(const Path& stem) const {
  Settings table = read_trace_settings(with_extension(stem, "json"));
  BaseRun run{.backward_loss = reported_number(table, "backward_loss"),
              .logged_loss = reported_number(table, "loss"),
              .examples = read_account(table).examples};
  const SafetensorsFile file(with_extension(stem, "safetensors"));
  const auto shapes = file.shapes();
  const auto read = [&](const std::string& kind, const TensorMap* otherwise) {
    if (otherwise != nullptr && !file.contains(kind + "/" + subject_.trained[0].name))
      return *otherwise;
    TensorMap tensors;
    for (const Parameter& each : subject_.trained) {
      const auto found = shapes.find(kind + "/" + each.name);
      if (found == shapes.end() || found->second != each.shape) {
        throw InputError("{}: lacks {}/{} in head's shape", file.path().string(), kind, each.name);
      }
      tensors[each.name] = file.read(found->first);
    }
    return tensors;
  };
  run.weights = read("weights", &run.weights);
  run.gradient = read("grad", nullptr);
  run.raw_gradient = read("raw_grad", &run.gradient);
  run.applied_gradient = read("applied_grad", &run.gradient);
  run.change = read("change", nullptr);
  return run;
}

}  // namespace twinstep

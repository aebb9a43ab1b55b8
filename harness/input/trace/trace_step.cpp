// The two files of one step.

#include "harness/input/data/token_record.h"
#include "harness/input/scenario/training_config.h"
#include "harness/input/trace/loop_json.h"
#include "harness/input/trace/module_json.h"
#include "harness/input/trace/released_changes.h"
#include "harness/input/trace/sample_json.h"
#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/io/safetensors.h"
#include "harness/judge/noise/allowance.h"
#include "reference/optimizers/optimizer.h"

#include <fmt/ranges.h>

#include <ranges>

namespace twinstep {
namespace {

constexpr double kUsualLossScale = 65536;
constexpr int kMostPlainRuns = 10;

std::map<std::string, int64_t> read_counts(Settings table) {
  std::map<std::string, int64_t> counts;
  for (const auto& [key, value] : table.json().items())
    counts[key] = table.integer(key, 1, kMaxCount).value_or(1);
  return counts;
}

Layout read_layout(Settings table) {
  Layout layout{.ways = read_counts(table.table("ways")),
                .dimensions = read_counts(table.table("dimensions")),
                .copies = read_counts(table.table("copies"))};
  Settings data_ranks = table.array("data_ranks");
  for (size_t i = 1; i <= data_ranks.json().size(); ++i)
    layout.data_ranks.push_back(data_ranks.integer(std::to_string(i), 0, kMaxCount).value_or(0));
  Settings replicas = table.array("replicas");
  for (size_t i = 1; i <= replicas.json().size(); ++i) {
    Settings each = replicas.table(std::to_string(i));
    Settings ranks = each.array("ranks");
    layout.replicas.push_back({.kind = each.text("kind").value_or(""),
                               .tensor = each.text("tensor").value_or(""),
                               .ranks = {ranks.integer("1", 0, kMaxCount).value_or(0),
                                         ranks.integer("2", 0, kMaxCount).value_or(0)},
                               .distance = reported_number(each, "distance").value_or(0),
                               .size = reported_number(each, "size").value_or(0)});
  }
  return layout;
}

// Those of a loss that we can define, where backward itself has reduced over the ranks.
std::vector<LossWeight> weights_of_terms(const StepRecord& record) {
  const Observed& observed = record.observed;
  std::vector<LossWeight> weights;
  if (observed.objective != Oracle::reference || !observed.averaged ||
      !observed.unexplained.empty())
    return weights;
  for (const LossTerm& term : observed.terms) {
    if (term.count == 0) continue;
    weights.push_back({.weight = term.weight / static_cast<double>(record.ranks.value_or(1)),
                       .count = std::llround(term.count),
                       .bias = kNoiseMultiple * term.roundoff});
  }
  return weights;
}

// PyTorch's own accumulation is trusted, so the sum is the gradient as backward left it. Each edit
// after that rounds it once, and may round its factor.
void sum_from_backward(StepRecord& record) {
  SumEvidence& summing = record.summing;
  if (summing.weights.empty()) summing.weights = weights_of_terms(record);
  if (summing.weights.empty() || record.observed.raw_gradient.size() != record.gradient.size())
    return;
  summing.sum = record.observed.raw_gradient;
  for (const auto& [name, raw] : summing.sum) {
    if (!record.gradient.contains(name)) continue;
    const at::ScalarType dtype = record.gradient.at(name).scalar_type();
    const double roundoff = chain_roundoff(dtype) * static_cast<double>(record.observed.edits + 1);
    const double underflow = dtype == at::kHalf ? 0x1p-24 * std::sqrt(raw.numel()) : 0;
    summing.rounding[name] = roundoff * reference::l2_norm(raw) + underflow;
  }
  if (summing.rounding.size() != summing.sum.size()) summing = {};
}

}  // namespace

std::optional<double> reported_number(Settings& step, const std::string& key) {
  const Json value = step.raw(key);
  if (value.is_null()) return std::nullopt;
  const std::array<Json, 6> non_finite{"NaN", "Infinity", "-Infinity", "nan", "inf", "-inf"};
  if (!value.is_number() && std::ranges::count(non_finite, value) == 0)
    step.expect(key, "a number");
  return number_from_json(value);
}

StepRecord Trace::read_step_without_tensors(int64_t step) const {
  StepRecord record{.summary = {.step = step}};
  read_step_json(record);
  return record;
}

StepRecord Trace::read_step(int64_t step) const {
  StepRecord record = read_step_without_tensors(step);
  read_step_tensors(record);
  if (!has_operators_) migrate_changes(record);
  if (against_ == Against::base) record.base = read_base_step(record);
  choose_oracle(record);
  return record;
}

void Trace::choose_oracle(StepRecord& record) const {
  const int64_t limit = subject_.model.length_limit.value_or(INT64_MAX);
  const auto overlong = std::ranges::find_if(
      record.documents, [&](const Document& each) { return each.length() > limit; });
  if (overlong == record.documents.end()) {
    if (prefers_reference_ && record.observed.reference_may_judge) record.plain_runs.clear();
  } else if (record.plain_runs.empty() && record.observed.undecided.empty()) {
    throw InputError(
        "{}: documents[{}]: has {} tokens, and the model {} positions; record documents unpacked",
        step_file(record.summary.step, "json").string(), overlong - record.documents.begin(),
        overlong->length(), limit);
  }
}

void Trace::read_step_json(StepRecord& record) const {
  Settings step = read_trace_settings(step_file(record.summary.step, "json"));
  const auto lr = step.number("lr", kNotNegative);
  record.summary.lr = lr.value_or(0);
  record.summary.loss = reported_number(step, "loss");
  record.summary.grad_norm = reported_number(step, "grad_norm");
  const bool fp16 = subject_.precision == Precision::fp16;
  record.loss_scale = step.number("loss_scale", kPositive).value_or(fp16 ? kUsualLossScale : 1);
  read_documents(step, record);
  Settings without_later_fields = step;
  refuse_slips(without_later_fields);
  if (!lr) step.expect("lr", "the learning rate of this step");

  record.ranks = step.integer("ranks", 1, kMaxCount);
  record.micro_batches = step.integer("micro_batches", 1, kMaxCount);
  if (step.boolean("skipped").value_or(false)) record.summary.outcome = Outcome::overflow;
  if (subject_.knows_optimizer || has_operators_) read_groups(step.array("groups"), record);
  read_observed(observed_table(step), record);
  if (against_ == Against::definition) return;

  Settings observed = observed_table(step);
  ScriptAccount& account = record.observed.account = read_account(observed);
  record.summary.loss = record.observed.loss ? record.observed.loss : account.backward_loss;
  Settings groups = step.array("groups");
  for (size_t i = 1; i <= groups.json().size(); ++i) {
    Settings group = groups.table(std::to_string(i));
    const std::vector<std::string> names = group.texts("parameters");
    group.accept("parameters");
    for (const std::string& name : names) account.settings[name] = group.json();
  }
}

std::vector<std::string> Trace::read_names(Settings& table, const std::string& key) const {
  std::vector<std::string> names = table.texts(key);
  for (const std::string& name : names) {
    if (std::ranges::count(subject_.trained, name, &Parameter::name) == 0)
      table.fail(key, fmt::format("has {}, which is no trained tensor", name));
  }
  return names;
}

void Trace::read_observed(Settings table, StepRecord& record) const {
  Observed& observed = record.observed;
  observed.model = table.choice<Oracle>("model").value_or(observed.model);
  observed.objective = table.choice<Oracle>("objective").value_or(observed.objective);
  observed.reference_may_judge = table.boolean("reference_may_judge").value_or(true);
  observed.undecided = table.text("undecided").value_or("");
  for (const std::string& name : read_names(table, "unexplained"))
    observed.unexplained.insert(name);
  for (const std::string& name : read_names(table, "without_gradient"))
    observed.without_gradient.insert(name);
  for (const std::string& name : read_names(table, "unstepped")) observed.unstepped.insert(name);
  observed.terms = read_terms(table);
  observed.declared = table.boolean("declared").value_or(false);
  observed.averaged = table.boolean("averaged").value_or(true);
  observed.changes = read_changes(table);
  Settings changes = table.array("changes");
  for (size_t i = 1; i <= changes.json().size(); ++i) {
    Settings each = changes.table(std::to_string(i));
    read_names(each, "parameters");
  }
  observed.update_factors = read_doubles(table, "update_factors");
  observed.update_undecided = table.text("update_undecided").value_or("");
  observed.further_runs = table.integer("further_runs", 0, kMostPlainRuns).value_or(0);
  observed.loss = reported_number(table, "loss");
  observed.loss_rounding = table.number("loss_rounding", kNotNegative).value_or(0);
  observed.edits = table.integer("edits", 0, kMaxCount).value_or(0);
  observed.laws = read_laws(table);
  observed.clipped_midway = table.boolean("clipped_midway").value_or(false);
  observed.stale = table.boolean("stale").value_or(false);
  observed.packed = table.boolean("packed").value_or(false);
  observed.backward_site = table.text("backward_site").value_or("");
  observed.update_site = table.text("update_site").value_or("");
  observed.notices = table.texts("notices");
  observed.layout = read_layout(table.table("layout"));

  Settings clippings = table.array("clippings");
  for (size_t i = 1; i <= clippings.json().size(); ++i) {
    Settings each = clippings.table(std::to_string(i));
    observed.clippings.push_back({.parameters = read_names(each, "parameters"),
                                  .max_value = each.number("max_value", kNotNegative),
                                  .max_norm = reported_number(each, "max_norm").value_or(INFINITY),
                                  .norm = reported_number(each, "norm"),
                                  .given_norm = each.boolean("given_norm").value_or(false)});
  }
  Settings warnings = table.array("warnings");
  for (size_t i = 1; i <= warnings.json().size(); ++i) {
    Settings each = warnings.table(std::to_string(i));
    observed.warnings.push_back({each.text("tensor").value_or(""),
                                 each.text("message").value_or(""), each.choice<Cause>("cause")});
  }
}

void Trace::read_documents(Settings& step, StepRecord& record) const {
  const Json documents = step.raw("documents");
  if (!documents.is_null() && (!documents.is_array() || documents.empty())) {
    step.expect("documents", "an array of objects with input_ids and labels");
  }
  for (const Json& entry : documents) {
    const std::string where =
        fmt::format("{}[{}]", step.locate("documents"), record.documents.size());
    if (!entry.contains("input_ids")) throw InputError("{}: has no input_ids; record them", where);
    const Record document(to_text(entry), trace_document_fields(), where);
    record.documents.push_back(undivided_document(document, vocab_size()));
  }
}

void Trace::read_groups(Settings groups, StepRecord& record) const {
  Json defaults = optimizer_;
  defaults["lr"] = record.summary.lr;
  for (size_t i = 1; i <= groups.json().size(); ++i) {
    Settings table =
        groups.table(std::to_string(i)).over(defaults, (folder_ / "trace.json").string());
    if (table.raw("name").is_null() && table.json().contains("name"))
      table.expect("name", "an algorithm's name, or be left out");
    const bool unknown = table.raw("name") == "other";
    if (unknown) table.accept("name");
    const auto group = std::make_shared<ParameterGroup>(
        ParameterGroup{.optimizer = read_recorded_optimizer(table),
                       .update = table.integer("update", 1, kMaxCount),
                       .state_block = table.integer("state_block", 1, kMaxCount),
                       .guessed = table.boolean("guessed").value_or(false),
                       .unknown = unknown});
    for (const std::string& name : table.texts("parameters")) {
      if (shapes_.contains(name) && record.groups.emplace(name, group).second) continue;
      table.fail("parameters",
                 fmt::format("has {}, which is no tensor of the model, or is in two groups", name));
    }
    table.refuse_unknown_keys();
  }
}

void Trace::read_step_tensors(StepRecord& record) const {
  const SafetensorsFile file(step_file(record.summary.step, "safetensors"));
  TensorMap tensors = file.read_all();
  for (int run = 2; std::filesystem::exists(answer_file(record.summary.step, run)); ++run)
    tensors.merge(SafetensorsFile(answer_file(record.summary.step, run)).read_all());
  read_taps(record, tensors);
  TensorMap working;
  std::map<std::string, TensorMap*> kinds{{"weights", &record.before.weights},
                                          {"grad", &record.gradient},
                                          {"updated", &record.after.weights},
                                          {"raw_grad", &record.observed.raw_gradient},
                                          {"applied_grad", &record.observed.applied_gradient},
                                          {"shard", &record.observed.layout.shards},
                                          {"working", &working}};
  for (const std::string slot : kAllSlots) {
    kinds[slot] = &record.after.slots[slot];
    kinds[slot + "_before"] = &record.before.slots[slot];
  }
  record.plain_runs.reserve(kMostPlainRuns);  // `kinds` points into it
  for (int run = 0; run < kMostPlainRuns; ++run) {
    const auto terms = tensors.extract(fmt::format("plain{}_loss_terms", run));
    if (!terms) break;
    record.plain_runs.push_back({terms.mapped().to(at::kDouble).flatten()});
    kinds[fmt::format("plain{}_grad", run)] = &record.plain_runs.back().tensors;
  }
  record.plain_updates.resize(2);
  kinds["plain0_change"] = &record.plain_updates[0].tensors;
  kinds["plain1_change"] = &record.plain_updates[1].tensors;

  for (const auto& [key, tensor] : tensors) {
    const auto kind = kinds.find(key.substr(0, key.find('/')));
    const auto shape = shapes_.find(key.substr(key.find('/') + 1));
    if (kind == kinds.end() || shape == shapes_.end()) {
      throw InputError(
          "{}: {} is not a tensor of the model in trace.json; write weights/, grad/, "
          "updated/, m/ or v/ and a name of named_parameters(), a tied tensor once",
          file.path().string(), key);
    }
    const std::vector<int64_t> expected =
        slot_shape(kind->first.substr(0, kind->first.find("_before")), shape->second);
    if (tensor.sizes() != expected) {
      throw InputError("{}: {} has shape {}, and the model in trace.json has {}; make them agree",
                       file.path().string(), key, tensor.sizes().vec(), expected);
    }
    (*kind->second)[shape->first] = tensor;
  }
  if (!working.empty()) record.working_weights.push_back(std::move(working));
  if (record.plain_updates[0].tensors.empty()) record.plain_updates.clear();
  check_plain_runs(record, file.path());
  sum_from_backward(record);
  if (record.summary.step == first_step()) require_first_slots(record, file.path());
}

// Takes the tensors that it reads out of `tensors`.
void Trace::read_taps(StepRecord& record, TensorMap& tensors) const {
  Settings step = read_trace_settings(step_file(record.summary.step, "json"));
  Settings observed = observed_table(step);
  record.modules = read_modules(observed, tensors);
  record.summing.weights = read_weights(observed);
  record.sample = read_sample(observed, subject_.trained, tensors);
  std::erase_if(tensors, [](const auto& each) { return each.first.starts_with(kTokensPrefix); });
}

void Trace::require_first_slots(const StepRecord& record, const Path& file) const {
  if (!subject_.knows_optimizer || against_ != Against::definition) return;
  for (const Parameter& parameter : subject_.trained) {
    const ParameterGroup group = record.group_of(parameter.name, subject_.optimizer);
    if (group.optimizer.algorithm == Algorithm::muon && parameter.shape.size() != 2 &&
        (record.groups.empty() || record.groups.contains(parameter.name))) {
      throw InputError("{}: {} is no matrix, so Muon cannot train it; put it in another group",
                       file.string(), parameter.name);
    }
    if (group.unknown || declared_.updates_before == 0 || group.update == 1) continue;
    if (!record.groups.empty() && !record.groups.contains(parameter.name)) continue;
    for (const std::string& slot : group.optimizer.slots(parameter.shape.size())) {
      if (record.before.slot(slot).contains(parameter.name)) continue;
      throw InputError("{}: lacks {}_before/{}, which a trace that begins after update 1 needs",
                       file.string(), slot, parameter.name);
    }
  }
}

void Trace::check_plain_runs(const StepRecord& record, const Path& file) const {
  if (record.plain_runs.size() == 1) {
    throw InputError("{}: has plain0, the truth, but no plain1 at working precision; store both",
                     file.string());
  }
  const std::vector<PlainRun>& updates = record.plain_updates;
  if (!updates.empty() && !std::ranges::equal(updates[0].tensors | std::views::keys,
                                              updates[1].tensors | std::views::keys)) {
    throw InputError("{}: plain0_change and plain1_change must have the same tensors",
                     file.string());
  }
  for (const PlainRun& run : record.plain_runs) {
    const auto lacks = [&](const Parameter& each) { return !run.tensors.contains(each.name); };
    if (std::ranges::any_of(subject_.trained, lacks) ||
        run.loss_terms.numel() != record.plain_runs[0].loss_terms.numel()) {
      throw InputError("{}: a plain run lacks a gradient or a term of the loss; store all of each",
                       file.string());
    }
  }
}

}  // namespace twinstep

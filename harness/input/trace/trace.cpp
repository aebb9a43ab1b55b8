#include "harness/input/trace/trace.h"

#include "harness/input/data/record_file.h"
#include "harness/input/data/token_record.h"
#include "harness/input/scenario/training_config.h"
#include "harness/io/errors.h"
#include "harness/io/safetensors.h"
#include "harness/spec/families/model_config.h"

namespace twinstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFormat = "twinstep-trace/1";
constexpr const char* kDataset = "dataset.jsonl";

enum class TracePrecision : uint8_t { fp32, bf16, fp16, tf32 };
constexpr auto names_of(TracePrecision) { return names("fp32", "bf16", "fp16", "tf32"); }

}  // namespace

Settings read_trace_settings(const Path& file) {
  return {parse_python_json(read_text(file), file.string()), file.string()};
}

// Unknown fields are allowed, but a misspelled known one would leave its check out in silence.
void refuse_slips(Settings& settings) {
  for (const std::string& key : settings.unknown_keys()) {
    if (!settings.resembles_known_key(key) || key == "step") settings.accept(key);
  }
  settings.refuse_unknown_keys();
}

Settings observed_table(Settings& settings) {
  if (!settings.raw("observed").is_object()) settings.accept("observed");
  return settings.table("observed");
}

Trace::Trace(const Path& folder)
    : folder_(folder.filename() == "trace.json" ? fs::absolute(folder).parent_path() : folder) {
  std::error_code error;
  if (!fs::exists(folder_ / "trace.json", error)) {
    throw InputError("{}: there is no trace.json there; name the folder of a trace",
                     folder.string());
  }
  read_header();
  find_steps();
  find_parameters();
}

void Trace::read_header() {
  Settings header = read_trace_settings(folder_ / "trace.json");
  if (header.text("format") != kFormat) header.expect("format", fmt::format("\"{}\"", kFormat));
  producer_ = header.text("producer").value_or("");
  const auto precision = header.choice<TracePrecision>("precision");
  Settings model = header.table("model");
  Settings loss = header.table("loss");
  Settings optimizer = header.table("optimizer");
  refuse_slips(header);
  if (!precision) header.expect("precision", "one of fp32, tf32, bf16, fp16");
  if (model.json().empty()) header.expect("model", "the model's config.json");
  if (optimizer.json().empty()) header.expect("optimizer", "the optimizer's settings");

  subject_.tf32 = precision == TracePrecision::tf32;
  subject_.precision = subject_.tf32 ? Precision::fp32 : static_cast<Precision>(*precision);
  subject_.objective = read_objective(loss);
  read_loss_scale(loss);  // allowed as in a scenario, but each step has its own scale
  loss.refuse_unknown_keys();
  subject_.knows_model = model.raw("model_type") != "other";
  if (subject_.knows_model) subject_.model = read_model_config(model, ConfigUse::train, notices_);
  const auto is_about_dropout = [](const std::string& notice) {
    return notice.starts_with("dropout");
  };
  if (std::ranges::any_of(notices_, is_about_dropout))
    notices_.emplace_back("a trainer that really used dropout cannot pass");
  subject_.knows_optimizer = optimizer.raw("name") != "other";
  if (!subject_.knows_optimizer) optimizer.accept("name");  // its schedule may still be declared
  subject_.optimizer = read_recorded_optimizer(optimizer);
  optimizer.refuse_unknown_keys();
  optimizer_ = optimizer.json();

  // These keys are newer than the format. Were they known to refuse_slips, it could take an older
  // trace's own field for a misspelling of one.
  header = read_trace_settings(folder_ / "trace.json");
  frozen_ = header.texts("frozen");
  declared_.steps_before = header.integer("first_step", 1, kMaxCount).value_or(1) - 1;
  declared_.updates_before =
      header.integer("updates_before", 0, declared_.steps_before).value_or(declared_.steps_before);
  declared_.schedule_steps = header.integer("schedule_steps", 1, kMaxCount);
  Settings observed = observed_table(header);
  setup_ = observed.text("setup");
  against_ = observed.choice<Against>("against").value_or(against_);
  config_ = observed.table("config").json();
  tested_ = observed.table("tested").json();
  subject_.inferred = observed.boolean("inferred").value_or(false);
  demands_.strict = observed.boolean("strict").value_or(false);
  has_operators_ = observed.boolean("operators").value_or(false);
  for (const std::string& name : observed.texts("require")) {
    if (!require(demands_, name)) observed.expect("require", "an array of stages and parts");
  }
  for (const std::string& name : observed.texts("accept")) {
    const std::optional<Cause> cause = cause_named(name);
    if (!cause) observed.expect("accept", "an array of the codes of causes");
    demands_.accepted.insert(cause.value_or(Cause{}));
  }
  if (Settings config = header.table("maybe_model");
      !subject_.knows_model && !config.json().empty())
    try_model(config);
}

void Trace::try_model(Settings config) {
  try {
    const Json classes = config.raw("architectures");
    std::vector<std::string> unused_notices;
    const ModelSpec model = read_model_config(config, ConfigUse::train, unused_notices);
    if (!classes.is_null() && classes != Json::array({model.architecture})) return;
    subject_.model = model;
    subject_.knows_model = prefers_reference_ = true;
  } catch (const InputError& error) {
    notices_.push_back(fmt::format("the reference lacks this model ({})", error.what()));
  }
}

Declared Trace::declared() const {
  Declared declared = declared_;
  if (!fs::exists(folder_ / kDataset)) return declared;
  DatasetCheck& dataset = declared.dataset.emplace();
  RecordFile file({.path = folder_ / kDataset}, trace_document_fields());
  std::optional<Record> record = file.read();
  if (!record) throw InputError("{}: holds no record", file.shard().string());
  for (; record; record = file.read()) dataset.add(undivided_document(*record, vocab_size()));
  return declared;
}

void Trace::find_steps() {
  for (const Path& file : fs::directory_iterator(folder_)) {
    const bool of_a_step = glob_matches("step-[0-9][0-9][0-9][0-9][0-9][0-9]*", file.stem()) &&
                           (file.extension() == ".json" || file.extension() == ".safetensors");
    if (!of_a_step) continue;
    last_step_ = std::max<int64_t>(last_step_, std::strtoll(file.stem().c_str() + 5, nullptr, 10));
  }
  for (int64_t step = first_step(); step <= std::max(last_step_, first_step()); ++step) {
    for (const Path& file : {step_file(step, "json"), step_file(step, "safetensors")}) {
      if (!fs::is_regular_file(file)) {
        throw InputError(
            "{}: is missing; a trace needs both files of every step from {} (first_step) to its "
            "last",
            file.string(), first_step());
      }
    }
  }
}

// For a model of type "other", the parameters are the weights of the first step.
void Trace::find_parameters() {
  if (subject_.knows_model) {
    for (const Parameter& each : parameters_of(subject_.model)) shapes_[each.name] = each.shape;
  } else {
    const std::string_view prefix = "weights/";
    for (const auto& [key, shape] :
         SafetensorsFile(step_file(first_step(), "safetensors")).shapes()) {
      if (key.starts_with(prefix)) shapes_[key.substr(prefix.size())] = shape;
    }
  }
  for (const auto& [name, shape] : shapes_) {
    const auto matches = [&](const std::string& glob) {
      return glob == name || glob_matches(glob, name);
    };
    if (std::ranges::none_of(frozen_, matches)) subject_.trained.push_back({name, shape, {}});
  }
  if (subject_.trained.empty()) {
    throw InputError(
        "{}: no tensor is trained; record weights/NAME in the first step, and freeze fewer",
        folder_.string());
  }
}

Path Trace::answer_file(int64_t step, size_t run) const {
  return step_file(step, fmt::format("plain{}.safetensors", run).c_str());
}

Path Trace::step_file(int64_t step, const char* extension) const {
  return folder_ / fmt::format("step-{:06}.{}", step, extension);
}

}  // namespace twinstep

#include "harness/trace/trace.h"

#include "harness/contract/errors.h"
#include "harness/contract/safetensors.h"
#include "harness/data/record.h"
#include "harness/scenario/model_config.h"
#include "harness/scenario/training_config.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace twinstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFormat = "twinstep-trace/1";
constexpr double kUsualLossScale = 65536;

Settings read_settings(const Path& file) {
  return {parse_python_json(read_text(file), file.string()), file.string()};
}

std::optional<double> reported_number(Settings& step, const std::string& key) {
  const Json value = step.raw(key);
  if (value.is_null()) return std::nullopt;
  const std::array<Json, 6> non_finite{"NaN", "Infinity", "-Infinity", "nan", "inf", "-inf"};
  if (!value.is_number() && std::ranges::count(non_finite, value) == 0)
    step.expect(key, "a number");
  return number_from_json(value);
}

// A field that looks like a slip for a known one would leave something unchecked in silence.
void refuse_slips(Settings& settings) {
  for (const std::string& key : settings.unknown_keys()) {
    if (!settings.resembles_known_key(key) || key == "step") settings.accept(key);
  }
  settings.refuse_unknown_keys();
}

}  // namespace

Trace::Trace(const Path& folder)
    : folder_(folder.filename() == "trace.json" ? fs::absolute(folder).parent_path() : folder) {
  std::error_code error;
  if (!fs::exists(folder_ / "trace.json", error)) {
    throw InputError("{}: there is no trace.json there; name the folder of a trace",
                     folder.string());
  }
  read_header();
  find_steps();
}

void Trace::read_header() {
  Settings header = read_settings(folder_ / "trace.json");
  if (header.text("format") != kFormat) header.expect("format", fmt::format("\"{}\"", kFormat));
  producer_ = header.text("producer").value_or("");
  const auto precision = header.choice<Precision>("precision");
  Settings model = header.table("model");
  Settings loss = header.table("loss");
  Settings optimizer = header.table("optimizer");
  refuse_slips(header);
  if (!precision) header.expect("precision", "one of fp32, bf16, fp16");
  if (model.json().empty()) header.expect("model", "the model's config.json");
  if (optimizer.json().empty()) header.expect("optimizer", "the optimizer's settings");

  subject_ = {.model = read_model_config(model, ConfigUse::train, notices_),
              .precision = *precision,
              .weighting = read_loss(loss).weighting,
              .optimizer = read_optimizer(optimizer)};
  loss.refuse_unknown_keys();
  optimizer.refuse_unknown_keys();
  if (!notices_.empty()) notices_.emplace_back("a trainer that really used dropout cannot pass");
}

void Trace::find_steps() {
  for (const Path& file : fs::directory_iterator(folder_)) {
    const bool of_a_step = glob_matches("step-[0-9][0-9][0-9][0-9][0-9][0-9]*", file.stem()) &&
                           (file.extension() == ".json" || file.extension() == ".safetensors");
    if (!of_a_step) continue;
    steps_ = std::max<int64_t>(steps_, std::strtoll(file.stem().c_str() + 5, nullptr, 10));
  }
  for (int64_t step = 1; step <= std::max<int64_t>(steps_, 1); ++step) {
    for (const Path& file : {step_file(step, "json"), step_file(step, "safetensors")}) {
      if (fs::exists(file)) continue;
      throw InputError("{}: is missing; a trace needs both files of every step from 1 to its last",
                       file.string());
    }
  }
}

Path Trace::step_file(int64_t step, const char* extension) const {
  return folder_ / fmt::format("step-{:06}.{}", step, extension);
}

StepRecord Trace::read_step(int64_t step) const {
  StepRecord record{.summary = {.step = step}};
  read_step_json(record);
  read_step_tensors(record);
  return record;
}

void Trace::read_step_json(StepRecord& record) const {
  const Path file = step_file(record.summary.step, "json");
  Settings step = read_settings(file);
  const auto lr = step.number("lr", kNotNegative);
  record.summary.loss = reported_number(step, "loss");
  record.summary.grad_norm = reported_number(step, "grad_norm");
  const bool fp16 = subject_.precision == Precision::fp16;
  record.loss_scale = step.number("loss_scale", kPositive).value_or(fp16 ? kUsualLossScale : 1);
  record.ranks = step.integer("ranks", 1, kMaxCount);
  record.micro_batches = step.integer("micro_batches", 1, kMaxCount);
  const Json documents = step.raw("documents");
  refuse_slips(step);
  if (!lr) step.expect("lr", "the learning rate of this step");
  record.summary.lr = *lr;

  if (!documents.is_null() && (!documents.is_array() || documents.empty())) {
    step.expect("documents", "an array of objects with input_ids and labels");
  }
  const ModelSpec& model = subject_.model;
  for (const Json& entry : documents) {
    const std::string where =
        fmt::format("{}: documents[{}]", file.string(), record.documents.size());
    if (!entry.contains("input_ids")) throw InputError("{}: has no input_ids; record them", where);
    const Document& document =
        record.documents.emplace_back(document_of(entry, {}, model.vocab_size, where));
    if (model.family == Family::gpt2 && document.length() > model.max_positions) {
      throw InputError("{}: has {} tokens, and the model {} positions; record documents unpacked",
                       where, document.length(), model.max_positions);
    }
  }
}

void Trace::read_step_tensors(StepRecord& record) const {
  const SafetensorsFile file(step_file(record.summary.step, "safetensors"));
  const std::map<std::string, TensorMap*> groups{{"weights", &record.before.weights},
                                                 {"grad", &record.gradient},
                                                 {"updated", &record.after.weights},
                                                 {"m", &record.after.m},
                                                 {"v", &record.after.v}};
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const Parameter& parameter : parameters_of(subject_.model))
    shapes[parameter.name] = parameter.shape;

  for (const auto& [key, tensor] : file.read_all()) {
    const auto group = groups.find(key.substr(0, key.find('/')));
    const auto shape = shapes.find(key.substr(key.find('/') + 1));
    if (group == groups.end() || shape == shapes.end()) {
      throw InputError(
          "{}: {} is not a tensor of the model in trace.json; write weights/, grad/, "
          "updated/, m/ or v/ and a name of named_parameters(), a tied tensor once",
          file.path().string(), key);
    }
    if (tensor.sizes() != shape->second) {
      throw InputError("{}: {} has shape {}, and the model in trace.json has {}; make them agree",
                       file.path().string(), key, tensor.sizes().vec(), shape->second);
    }
    (*group->second)[shape->first] = tensor;
  }
}

}  // namespace twinstep

#include "harness/input/scenario/first_weights.h"

#include "harness/io/errors.h"
#include "harness/io/safetensors.h"
#include "harness/spec/random.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <fmt/ranges.h>

#include <numbers>

namespace twinstep {
namespace {

namespace fs = std::filesystem;

// Box-Muller on our own stream: LibTorch's normal_() gives other numbers on other processors.
at::Tensor normal(const Parameter& parameter, double deviation, std::mt19937_64 random) {
  at::Tensor values = at::empty(parameter.shape, at::kFloat);
  auto* value = values.data_ptr<float>();
  for (int64_t i = 0; i < values.numel(); i += 2) {
    const double radius = deviation * std::sqrt(-2 * std::log(random_fraction(random)));
    const double angle = 2 * std::numbers::pi * random_fraction(random);
    value[i] = static_cast<float>(radius * std::cos(angle));
    if (i + 1 < values.numel()) value[i + 1] = static_cast<float>(radius * std::sin(angle));
  }
  return values;
}

WeightSource seeded_weights(const ModelSpec& model, int64_t seed) {
  std::map<std::string, int64_t> numbers;
  for (const Parameter& parameter : parameters_of(model)) {
    numbers.emplace(parameter.name, numbers.size());
  }
  return [=](const Parameter& parameter) {
    if (parameter.role == ParameterRole::bias) return at::full(parameter.shape, 0, at::kFloat);
    if (parameter.role == ParameterRole::gain)
      return at::full(parameter.shape, 1 - model.norm.gain_offset, at::kFloat);
    const bool is_output = parameter.name.ends_with(model.names.attention_out + ".weight") ||
                           parameter.name.ends_with(model.names.mlp_out + ".weight");
    const double deviation = is_output ? model.output_initializer_range : model.initializer_range;
    at::Tensor values = normal(parameter, deviation,
                               random_stream(seed, RandomUse::weights, numbers.at(parameter.name)));
    if (parameter.role == ParameterRole::embedding && model.padding_token) {
      values[*model.padding_token].zero_();
    }
    return values;
  };
}

// In fp32. Undefined if no file has it.
at::Tensor find_weight(const std::vector<SafetensorsFile>& files, const Parameter& parameter) {
  // A checkpoint of the model without its head, as GPT-2's is, lacks the first part of each name.
  for (const std::string& name :
       {parameter.name, parameter.name.substr(parameter.name.find('.') + 1)}) {
    for (const SafetensorsFile& file : files) {
      if (!file.contains(name)) continue;
      const at::Tensor weight = file.read(name);
      if (weight.sizes() != parameter.shape) {
        throw InputError("{}: {} has shape {}, and the config asks for {}; make them agree",
                         file.path().string(), name, weight.sizes().vec(), parameter.shape);
      }
      return weight.to(at::kFloat);
    }
  }
  return {};
}

at::Tensor read_weight(const std::vector<SafetensorsFile>& files, const ModelSpec& model,
                       const Parameter& parameter) {
  const std::string folder = files.front().path().parent_path().string();
  at::Tensor weight = find_weight(files, parameter);
  if (model.tied_head && parameter.name == model.names.token_embedding + ".weight") {
    // A tied tensor may be stored under either of its names, or under both.
    const Parameter head{model.names.head + ".weight", parameter.shape, ParameterRole::head};
    const at::Tensor as_head = find_weight(files, head);
    if (!weight.defined()) weight = as_head;
    if (as_head.defined() && !as_head.equal(weight)) {
      throw InputError(
          "{}: {} differs from {}, although the config ties them; set tie_word_embeddings to "
          "false, or remove it from the weights",
          folder, head.name, parameter.name);
    }
  }
  if (weight.defined()) return weight;
  throw InputError(
      "{}: no file there holds {}; check that the weights are whole and match the config", folder,
      parameter.name);
}

}  // namespace

WeightSource first_weights(const Scenario& scenario) {
  std::set<Path> stored;
  if (scenario.model_path) {
    for (const Path& path : fs::directory_iterator(*scenario.model_path)) {
      if (glob_matches("model*.safetensors", path.filename())) stored.insert(path);
    }
    for (const Path& path : fs::directory_iterator(*scenario.model_path)) {
      const bool weights = path.extension() == ".safetensors" ||
                           path.filename() == "model.safetensors.index.json" ||
                           glob_matches("pytorch_model*.bin", path.filename());
      if (stored.empty() && weights) {
        throw InputError("{}: weights are read from model*.safetensors only; save them as that",
                         path.string());
      }
    }
  }
  // As in transformers, a whole file comes before shards that an earlier save may have left.
  if (const Path whole = scenario.model_path.value_or("") / "model.safetensors";
      stored.contains(whole))
    stored = {whole};
  if (stored.empty()) return seeded_weights(scenario.training.model, scenario.training.seed);
  return [files = std::vector<SafetensorsFile>(stored.begin(), stored.end()),
          model = scenario.training.model](const Parameter& parameter) {
    return read_weight(files, model, parameter);
  };
}

}  // namespace twinstep

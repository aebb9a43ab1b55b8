#include "harness/testing/fixtures.h"

#include "harness/spec/families/families.h"
#include "harness/spec/families/model_config.h"
#include "harness/spec/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>

namespace twinstep::testing {

int64_t pick(std::mt19937_64& random, int64_t low, int64_t high) {
  return low + random_below(random, high - low + 1);
}

std::vector<std::string> trained_families() {
  std::vector<std::string> types;
  for (const Family& family : kFamilies) {
    if (family.use == ConfigUse::train) types.emplace_back(family.model_type);
  }
  return types;
}

ModelSpec small_model(const std::string& family, const std::string& changes) {
  const Json features = Json::parse(R"({
    "gemma3_text": {"sliding_window": 9, "sliding_window_pattern": 2, "query_pre_attn_scalar": 7,
                    "rope_scaling": {"rope_type": "linear", "factor": 8}},
    "mistral": {"sliding_window": 7},
    "phi3": {"sliding_window": 70, "partial_rotary_factor": 0.6},
    "qwen2": {"use_sliding_window": true, "sliding_window": 1, "max_window_layers": 1},
    "qwen3": {"rope_scaling": {"rope_type": "yarn", "factor": 4}}})");
  Json config{{"model_type", family},     {"vocab_size", 53},
              {"hidden_size", 36},        {"num_hidden_layers", 2},
              {"num_attention_heads", 6}, {"max_position_embeddings", 160}};
  config.update(
      family == "gpt2"
          ? Json{{"n_inner", 45}}
          : Json{{"intermediate_size", 45}, {"num_key_value_heads", 2}, {"head_dim", 10}});
  config.update(features.value(family, Json::object()));
  config.update(Json::parse(changes));
  return model_from(config);
}

TrainingSpec small_training(const std::string& family, Precision precision) {
  return {.steps = 3,
          .precision = precision,
          .model = small_model(family),
          .batch = {.documents = 7, .micro_batch_tokens = 40},
          .loss_scale = {.initial = 1024},
          .optimizer = {
              .lr = 0.01, .weight_decay = 0.1, .no_decay = {"*.bias", "*norm*"}, .clip_norm = 0.5}};
}

std::vector<Document> random_documents(int64_t count, int64_t max_length, int64_t vocab_size,
                                       uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Document> documents(count);
  for (Document& document : documents) {
    for (int64_t left = pick(random, 1, max_length); left > 0; --left) {
      document.input_ids.push_back(pick(random, 0, vocab_size - 1));
      document.labels.push_back(pick(random, 0, 2) == 0 ? kIgnoredLabel
                                                        : document.input_ids.back());
    }
  }
  return documents;
}

TensorMap random_weights(const ModelSpec& model, uint64_t seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  return all_weights(model, [&](const Parameter& parameter) {
    return at::randn(parameter.shape, generator) * 0.15 +
           (parameter.role == ParameterRole::gain ? 1 - model.norm.gain_offset : 0);
  });
}

std::string failures(const Comparisons& comparisons) {
  std::string text = comparisons.empty() ? "nothing was compared\n" : "";
  for (const Comparison& each : comparisons) {
    if (each.passes()) continue;
    text += fmt::format("{} {} {}: error {}, allowed {}. {}\n", name_of(each.stage), each.tensor,
                        each.quantity, each.error, each.allowed, each.hint);
  }
  return text;
}

Path Scratch::write(const std::string& name, std::string_view contents) const {
  const Path file = path() / name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

Path shared_folder() {
  const char* folder = std::getenv("TWINSTEP_SHARED");
  return folder != nullptr ? Path(folder) : Path(TWINSTEP_SOURCE_DIR).parent_path() / "shared";
}

std::string input_error(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no InputError was thrown";
}

}  // namespace twinstep::testing

#include "harness/testing/fixtures.h"

#include "harness/spec/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>

namespace twinstep::testing {

int64_t pick(std::mt19937_64& random, int64_t low, int64_t high) {
  return low + random_below(random, high - low + 1);
}

ModelSpec small_model(Family family) {
  const bool gpt2 = family == Family::gpt2;
  return {.family = family,
          .vocab_size = 53,
          .hidden_size = 36,
          .intermediate_size = 45,
          .layers = 2,
          .heads = 6,
          .kv_heads = gpt2 ? 6 : 2,
          .head_dim = gpt2 ? 6 : 10,
          .max_positions = 160,
          .tied_head = gpt2,
          .attention_bias = gpt2,
          .mlp_bias = gpt2};
}

TrainingSpec small_training(Family family, Precision precision) {
  return {.steps = 3,
          .precision = precision,
          .model = small_model(family),
          .batch = {.documents = 7, .micro_batch_tokens = 40},
          .loss = {.initial_scale = 1024},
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
           (parameter.role == ParameterRole::gain ? 1 : 0);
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

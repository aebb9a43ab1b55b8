#include "harness/spec/families/model_config.h"

#include "harness/io/files.h"
#include "harness/io/spelling.h"
#include "harness/spec/families/families.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace twinstep {
namespace {

// Globs for the keys that have no bearing on the loss: provenance, generation, other tasks' heads.
constexpr std::array kInertKeys{"_*",
                                "*_version",
                                "*_token_id",
                                "architectures",
                                "torch_dtype",
                                "dtype",
                                "use_cache",
                                "cache_implementation",
                                "n_ctx",
                                "pretraining_tp",
                                "gradient_checkpointing",
                                "attn_implementation",
                                "is_llama_config",
                                "unsloth_*",
                                "transformers.js_config",
                                "tokenizer_class",
                                "summary_*",
                                "task_specific_params",
                                "id2label",
                                "label2id",
                                "num_labels",
                                "problem_type",
                                "finetuning_task",
                                "prefix",
                                "return_dict*",
                                "output_*",
                                "torchscript",
                                "use_bfloat16",
                                "tf_legacy_loss",
                                "is_decoder",
                                "chunk_size_feed_forward",
                                "max_length",
                                "min_length",
                                "do_sample",
                                "early_stopping",
                                "num_beam*",
                                "num_return_sequences",
                                "temperature",
                                "top_k",
                                "top_p",
                                "typical_p",
                                "*_penalty",
                                "*no_repeat_ngram_size",
                                "bad_words_ids",
                                "remove_invalid_values",
                                "*suppress_tokens"};

// Features that published configs name although the family lacks them. Off, they change nothing.
constexpr std::array kAbsentFeatures{"attention_bias", "is_encoder_decoder", "lm_head_bias",
                                     "mlp_bias",       "rope_interleaved",   "tie_encoder_decoder",
                                     "use_mrope"};

const Family& family_of(Settings& settings, ConfigUse use) {
  const Json type = settings.raw("model_type");
  if (type.is_null()) return kFamilies[0];
  std::vector<std::string> usable;
  const Family* found = nullptr;
  for (const Family& family : kFamilies) {
    if (family.use == ConfigUse::train || use == ConfigUse::count)
      usable.emplace_back(family.model_type);
    if (type.is_string() && normalized(type) == family.model_type) found = &family;
  }
  if (found == nullptr)
    settings.expect("model_type", fmt::format("one of {}", fmt::join(usable, ", ")));
  if (use == ConfigUse::train && found->use == ConfigUse::count) {
    settings.fail("model_type",
                  fmt::format("is \"{}\", a mixture of experts: `flops` and `memory` count it, but "
                              "it cannot be trained. The trainers have {}",
                              found->model_type, fmt::join(usable, ", ")));
  }
  return *found;
}

// Keys that transformers reads for every family.
void read_common_keys(Config& config) {
  Settings& settings = config.settings;
  if (!settings.boolean("is_causal").value_or(true)) {
    settings.fail("is_causal", "is false, and only causal models are implemented");
  }
  if (settings.boolean("add_cross_attention").value_or(false)) {
    settings.fail("add_cross_attention", "is true, which is not implemented");
  }
  if (config.use == ConfigUse::count) config.ignore({"quantization_config"});
}

// An unknown key may switch on something that we lack, so it is refused. One that is false may
// switch something off in code other than transformers', so it gets a notice.
void refuse_other_keys(Config& config) {
  Settings& settings = config.settings;
  for (const std::string& key : settings.unknown_keys()) {
    const Json value = settings.json()[key];
    const auto matches = [&](const char* glob) { return glob_matches(glob, key); };
    if (std::ranges::any_of(kInertKeys, matches) ||
        (value == false && std::ranges::any_of(kAbsentFeatures, matches))) {
      settings.accept(key);
      continue;
    }
    if (settings.resembles_known_key(key)) continue;
    if (!value.empty() && value != false) {
      settings.fail(key, "is not implemented; remove it if it does not change the computation");
    }
    if (value == false) {
      config.notices.push_back(
          fmt::format("{} = false has no effect: transformers' {} has no such key", key,
                      config.resolved["model_type"].get<std::string>()));
    }
    settings.accept(key);
  }
  settings.refuse_unknown_keys();
}

}  // namespace

ModelSpec read_model_config(Settings& settings, ConfigUse use, std::vector<std::string>& notices) {
  const Family& family = family_of(settings, use);
  Config config(settings, use, notices);
  config.resolved = {
      {"model_type", family.model_type},
      {"initializer_range", settings.number("initializer_range", kNotNegative).value_or(0.02)}};
  ModelSpec model = family.read(config);
  read_common_keys(config);
  refuse_other_keys(config);
  model.type = family.model_type;
  model.architecture = family.architecture;
  model.config = to_text(config.resolved);
  return model;
}

bool is_own_family(Settings& settings) {
  const Json type = settings.raw("model_type");
  return !type.is_string() || std::ranges::any_of(kFamilies, [&](const Family& family) {
    return normalized(type) == family.model_type;
  });
}

ModelSpec model_from(const Json& config) {
  Settings settings(config, "a built-in config");
  std::vector<std::string> notices;
  return read_model_config(settings, ConfigUse::train, notices);
}

}  // namespace twinstep

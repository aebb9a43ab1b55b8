#include "harness/spec/families/model_config.h"

#include "harness/spec/training_spec.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace twinstep {
namespace {

// The first three in the order of LlamaKind.
enum class ModelType : uint8_t { llama, qwen2, mistral, gpt2 };
constexpr auto names_of(ModelType) { return names("llama", "qwen2", "mistral", "gpt2"); }

constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxTableRows = 1 << 26;
constexpr int64_t kMaxLayers = 1 << 12;

// Globs for the keys that have no bearing on the loss: provenance, generation, other tasks' heads.
constexpr std::array kInertKeys{"_*",
                                "*_version",
                                "*_token_id",
                                "architectures",
                                "torch_dtype",
                                "dtype",
                                "use_cache",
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

/// Refuses any value of `key` but those in `implemented`.
void require(Settings& config, ConfigUse use, const std::string& key,
             const std::vector<Json>& implemented) {
  const Json value = config.raw(key);
  if (use == ConfigUse::count || value.is_null()) return;
  if (std::ranges::find(implemented, value) != implemented.end()) return;
  config.fail(key, fmt::format("is {}, which is not implemented; only {} is", abbreviated(value),
                               abbreviated(implemented[0])));
}

/// GPT-2 has names of its own, and takes the common ones too.
int64_t either_key(Settings& config, const std::string& own, const std::string& common,
                   int64_t limit, int64_t fallback) {
  const auto by_own = config.integer(own, 1, limit);
  const auto by_common = config.integer(common, 1, limit);
  if (by_own && by_common && by_own != by_common) {
    config.fail(common, fmt::format("is another name for {}, which differs; set only one", own));
  }
  return by_own.value_or(by_common.value_or(fallback));
}

RopeScaling read_llama3_scaling(Settings& rope) {
  const auto needed = [&](const char* key) {
    const auto value = rope.number(key, kPositive);
    if (!value) rope.expect(key, "a number above 0");
    return *value;
  };
  const RopeScaling scaling{
      needed("factor"), needed("low_freq_factor"), needed("high_freq_factor"),
      rope.integer("original_max_position_embeddings", 1, kMaxTableRows).value_or(0)};
  if (scaling.original_positions == 0) rope.expect("original_max_position_embeddings", "a count");
  if (scaling.high_turns <= scaling.low_turns)
    rope.expect("high_freq_factor", "above low_freq_factor");
  return scaling;
}

void read_sliding_window(Settings& config, ConfigUse use, ModelSpec& model) {
  if (model.kind == LlamaKind::mistral) {  // where null means none, and a missing key does not
    model.sliding_window = config.integer("sliding_window", 1, kMaxTableRows);
    if (!config.json().contains("sliding_window")) model.sliding_window = 4096;
  }
  if (model.kind != LlamaKind::qwen2) return;
  require(config, use, "use_sliding_window", {false});
  require(config, use, "layer_types", {Json(model.layers, "full_attention")});
  for (const char* unused : {"sliding_window", "max_window_layers"}) config.raw(unused);
}

void read_rope(Settings& config, ConfigUse use, ModelSpec& model) {
  std::optional<double> theta = config.number("rope_theta", kPositive);
  for (const char* key : {"rope_scaling", "rope_parameters"}) {  // before and since transformers 5
    Settings rope = config.table(key);
    for (const char* type : {"rope_type", "type"}) {
      require(rope, use, type, {"default", "llama3"});
      if (rope.raw(type) == "llama3") model.rope_scaling = read_llama3_scaling(rope);
    }
    require(rope, use, "partial_rotary_factor", {1});
    if (const auto own = rope.number("rope_theta", kPositive)) {
      if (theta && theta != own) rope.fail("rope_theta", "differs from rope_theta; set only one");
      theta = own;
    }
    for (const std::string& unknown : rope.unknown_keys()) require(rope, use, unknown, {nullptr});
  }
  require(config, use, "partial_rotary_factor", {1});
  model.rope_theta = theta.value_or(10000);
}

ModelSpec read_llama(Settings& config, ConfigUse use, LlamaKind kind) {
  // transformers' defaults, for Llama, Qwen2 and Mistral.
  const auto by_kind = [kind](std::array<int64_t, 3> values) {
    return values.at(static_cast<size_t>(kind));
  };
  ModelSpec model{.family = Family::llama, .kind = kind};
  model.vocab_size =
      config.integer("vocab_size", 1, kMaxTableRows).value_or(by_kind({32000, 151936, 32000}));
  model.hidden_size = config.integer("hidden_size", 1, kMaxWidth).value_or(4096);
  model.intermediate_size =
      config.integer("intermediate_size", 1, kMaxWidth).value_or(by_kind({11008, 22016, 14336}));
  model.layers = config.integer("num_hidden_layers", 1, kMaxLayers).value_or(32);
  model.heads = config.integer("num_attention_heads", 1, kMaxWidth).value_or(32);
  model.kv_heads =
      config.integer("num_key_value_heads", 1, kMaxWidth)
          .value_or(config.json().contains("num_key_value_heads") ? model.heads
                                                                  : by_kind({model.heads, 32, 8}));
  model.head_dim = config.integer("head_dim", 1, kMaxWidth / model.heads)
                       .value_or(model.hidden_size / model.heads);
  model.max_positions = config.integer("max_position_embeddings", 1, kMaxTableRows)
                            .value_or(by_kind({2048, 32768, 131072}));
  model.tied_head = config.boolean("tie_word_embeddings").value_or(false);
  if (kind == LlamaKind::llama) {
    model.attention_bias = config.boolean("attention_bias").value_or(false);
    model.mlp_bias = config.boolean("mlp_bias").value_or(false);
  }
  model.norm_eps = config.number("rms_norm_eps", kPositive).value_or(1e-6);
  if (const auto pad = config.integer("pad_token_id", -model.vocab_size, model.vocab_size - 1)) {
    model.padding_token = (*pad + model.vocab_size) % model.vocab_size;
  }
  require(config, use, "hidden_act", {"silu", "swish"});
  read_rope(config, use, model);
  read_sliding_window(config, use, model);
  return model;
}

ModelSpec read_gpt2(Settings& config, ConfigUse use) {
  ModelSpec model{.family = Family::gpt2, .attention_bias = true, .mlp_bias = true};
  model.vocab_size = config.integer("vocab_size", 1, kMaxTableRows).value_or(50257);
  model.hidden_size = either_key(config, "n_embd", "hidden_size", kMaxWidth, 768);
  model.intermediate_size =
      config.integer("n_inner", 1, 4 * kMaxWidth).value_or(4 * model.hidden_size);
  model.layers = either_key(config, "n_layer", "num_hidden_layers", kMaxLayers, 12);
  model.heads = model.kv_heads = either_key(config, "n_head", "num_attention_heads", kMaxWidth, 12);
  model.head_dim = model.hidden_size / model.heads;
  model.max_positions =
      either_key(config, "n_positions", "max_position_embeddings", kMaxTableRows, 1024);
  model.tied_head = config.boolean("tie_word_embeddings").value_or(true);
  model.norm_eps = config.number("layer_norm_epsilon", kPositive).value_or(1e-5);
  require(config, use, "activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  require(config, use, "scale_attn_weights", {true});
  require(config, use, "scale_attn_by_inverse_layer_idx", {false});
  require(config, use, "reorder_and_upcast_attn", {false});
  require(config, ConfigUse::train, "add_cross_attention", {false});
  return model;
}

void note_dropout(Settings& config, Family family, std::vector<std::string>& notices) {
  const bool gpt2 = family == Family::gpt2;
  const auto keys = gpt2 ? std::vector<std::string>{"attn_pdrop", "embd_pdrop", "resid_pdrop"}
                         : std::vector<std::string>{"attention_dropout"};
  std::vector<std::string> asked;
  for (const std::string& key : keys) {
    const double rate = config.number(key, kNotNegative).value_or(gpt2 ? 0.1 : 0);
    if (rate > 0) asked.push_back(fmt::format("{} = {}", key, rate));
  }
  if (!asked.empty()) {
    notices.push_back(fmt::format("dropout is off on both sides, although the model has {}",
                                  fmt::join(asked, ", ")));
  }
}

// An unknown key may switch on something that we lack. Only one that is off is safe to pass over.
void refuse_other_keys(Settings& config) {
  for (const std::string& key : config.unknown_keys()) {
    const Json value = config.json()[key];
    const bool off = value.is_null() || value == false || value.empty();
    const auto matches = [&](const char* glob) { return glob_matches(glob, key); };
    if (std::ranges::any_of(kInertKeys, matches) || (off && !config.resembles_known_key(key))) {
      config.accept(key);
    } else if (!config.resembles_known_key(key)) {
      config.fail(key, "is not implemented; remove it if it does not change the computation");
    }
  }
  config.refuse_unknown_keys();
}

void check_shapes(const Settings& config, const ModelSpec& model) {
  const bool llama = model.family == Family::llama;
  if (model.hidden_size % model.heads != 0 && !(llama && config.json().contains("head_dim"))) {
    config.fail(llama ? "num_attention_heads" : "n_head",
                fmt::format("is {}; it must divide {}, which is {}", model.heads,
                            llama ? "hidden_size" : "n_embd", model.hidden_size));
  }
  if (model.heads % model.kv_heads != 0) {
    config.expect("num_key_value_heads",
                  fmt::format("a divisor of num_attention_heads, which is {}", model.heads));
  }
  if (llama && (model.head_dim % 2 != 0 || model.head_dim == 0)) {
    config.fail("head_dim", fmt::format("comes to {}; rotary positions need it even and above 0",
                                        model.head_dim));
  }
}

}  // namespace

ModelSpec read_model_config(Settings& config, ConfigUse use, std::vector<std::string>& notices) {
  const ModelType type = config.choice<ModelType>("model_type").value_or(ModelType::llama);
  ModelSpec model = type == ModelType::gpt2 ? read_gpt2(config, use)
                                            : read_llama(config, use, static_cast<LlamaKind>(type));
  model.initializer_range = config.number("initializer_range", kNotNegative).value_or(0.02);
  note_dropout(config, model.family, notices);
  refuse_other_keys(config);
  check_shapes(config, model);
  return model;
}

Json model_config_json(const ModelSpec& model) {
  const auto type =
      model.family == Family::gpt2 ? ModelType::gpt2 : static_cast<ModelType>(model.kind);
  Json config{{"model_type", name_of(type)},
              {"vocab_size", model.vocab_size},
              {"tie_word_embeddings", model.tied_head},
              {"initializer_range", model.initializer_range}};
  if (model.family == Family::gpt2) {
    config.update({{"n_embd", model.hidden_size},
                   {"n_inner", model.intermediate_size},
                   {"n_layer", model.layers},
                   {"n_head", model.heads},
                   {"n_positions", model.max_positions},
                   {"layer_norm_epsilon", model.norm_eps},
                   {"attn_pdrop", 0.0},
                   {"embd_pdrop", 0.0},
                   {"resid_pdrop", 0.0}});
    return config;
  }
  config.update({{"hidden_size", model.hidden_size},
                 {"intermediate_size", model.intermediate_size},
                 {"num_hidden_layers", model.layers},
                 {"num_attention_heads", model.heads},
                 {"num_key_value_heads", model.kv_heads},
                 {"head_dim", model.head_dim},
                 {"max_position_embeddings", model.max_positions},

                 {"rms_norm_eps", model.norm_eps},
                 {"rope_theta", model.rope_theta}});
  if (model.kind == LlamaKind::llama) {
    config.update({{"attention_bias", model.attention_bias}, {"mlp_bias", model.mlp_bias}});
  } else if (model.kind == LlamaKind::mistral) {
    config["sliding_window"] = model.sliding_window ? Json(*model.sliding_window) : Json();
  }
  if (const auto& scaling = model.rope_scaling) {
    config["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", scaling->factor},
                              {"low_freq_factor", scaling->low_turns},
                              {"high_freq_factor", scaling->high_turns},
                              {"original_max_position_embeddings", scaling->original_positions}};
  }
  if (model.padding_token) config["pad_token_id"] = *model.padding_token;
  return config;
}

}  // namespace twinstep

#include "harness/workflows/sweep/random_scenario.h"

#include "harness/spec/random.h"

namespace twinstep {
namespace {

constexpr int64_t kMostRanks = 5;
constexpr int kTimeoutSeconds = 10;  // these steps take milliseconds, so a hang shows soon

// Braced lists are evaluated in order, so every compiler draws the same numbers.
class Generator {
 public:
  Generator(int64_t seed, int64_t index) : random_(random_stream(seed, RandomUse::sweep, index)) {}

  Json scenario() {
    Json keys{{"seed", between(0, 999999)},
              {"steps", between(1, 5)},
              {"precision", one_of({"fp32", "bf16", "fp16"})},
              {"matmul", one_of({"auto", "auto", "highway", "libtorch"})},
              {"fused_kernels", !one_in(5)},
              {"fused_optimizer", !one_in(5)},
              {"recompute", one_in(3)},
              {"threads", one_of({1, 1, 1, 2, 3})},
              {"model", one_in(4) ? gpt2() : decoder()},
              {"loss", loss()},
              {"optimizer", optimizer()},
              {"zero", zero()}};
    add_data(keys);
    if (one_in(3)) keys["checkpoint"] = {{"every", between(1, 3)}, {"keep", between(2, 3)}};
    if (one_in(10)) keys["earlier_flops"] = one_of({"9223372036854775807", "18446744073709551615"});
    add_events(keys);
    return keys;
  }

 private:
  int64_t between(int64_t low, int64_t high) { return low + random_below(random_, high - low + 1); }
  bool one_in(int64_t times) { return random_below(random_, times) == 0; }
  Json one_of(const std::vector<Json>& values) {
    return values[between(0, std::ssize(values) - 1)];
  }
  // The least, the most, or one between.
  int64_t edgy(int64_t low, int64_t high) {
    const int64_t kind = between(0, 5);
    return kind == 0 ? low : kind == 1 ? high : between(low, high);
  }

  Json with_common_keys(Json model) {
    model.update({{"vocab_size", one_of({2, 7, 33, 64, 97, 257, 320})},
                  {"tie_word_embeddings", one_in(2)},
                  {"initializer_range", one_of({0.02, 0.02, 0.02, 0.1, 0.3})}});
    return model;
  }

  Json decoder() {
    const Json type =
        one_of({"llama", "llama", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3"});
    const int64_t kv_heads = between(1, 3);
    Json model = with_common_keys({{"model_type", type},
                                   {"hidden_size", edgy(3, 48)},
                                   {"intermediate_size", edgy(1, 70)},
                                   {"num_hidden_layers", between(1, 3)},
                                   {"num_attention_heads", kv_heads * between(1, 3)},
                                   {"num_key_value_heads", kv_heads},
                                   {"head_dim", 2 * edgy(1, 10)},
                                   {"rms_norm_eps", one_of({1e-6, 1e-5})},
                                   {"max_position_embeddings", one_of({160, 2048})},
                                   {"rope_theta", one_of({10000, 500000, 100})}});
    if (one_in(4)) model["pad_token_id"] = between(0, 1);
    if (type != "llama") model["sliding_window"] = one_of({1, 2, 5, 17, 64, 100, 4096});
    if (type != "phi3" && one_in(3)) model["rope_scaling"] = rope_scaling();

    if (type == "llama" || type == "qwen3" || type == "gemma3_text")
      model["attention_bias"] = one_in(3);
    if (type == "llama") model["mlp_bias"] = one_in(3);
    if (type == "qwen2" || type == "qwen3") {
      model.update({{"use_sliding_window", one_in(2)}, {"max_window_layers", between(0, 2)}});
    }
    if (type == "gemma3_text") {
      model.update({{"sliding_window_pattern", between(1, 3)},
                    {"query_pre_attn_scalar", one_of({4, 16, 256})},
                    {"rope_local_base_freq", one_of({10000, 50})}});
    }
    if (type == "phi3") add_phi3_rope(model);
    return model;
  }

  Json rope_scaling() {
    const Json type = one_of({"llama3", "yarn", "linear"});
    Json keys{{"rope_type", type}, {"factor", one_of({2, 8, 32})}};
    if (type != "linear") keys["original_max_position_embeddings"] = one_of({16, 64, 1024});
    if (type == "llama3")
      keys.update({{"low_freq_factor", one_of({1, 2})}, {"high_freq_factor", one_of({4, 8})}});
    if (type == "yarn") keys["beta_fast"] = one_of({1, 4, 32});
    return keys;
  }

  void add_phi3_rope(Json& model) {
    int64_t pairs = model["head_dim"].get<int64_t>() / 2;
    if (pairs % 2 == 0 && one_in(2)) {
      model["partial_rotary_factor"] = 0.5;
      pairs /= 2;
    }
    model["original_max_position_embeddings"] = one_of({160, 512});
    if (one_in(2)) return;
    Json factors;
    for (int64_t pair = 0; pair < pairs; ++pair) factors.push_back(one_of({1, 1.5, 4}));
    model["rope_scaling"] = {
        {"rope_type", "longrope"}, {"short_factor", factors}, {"long_factor", factors}};
  }

  Json gpt2() {
    const int64_t heads = between(1, 4);
    return with_common_keys({{"model_type", "gpt2"},
                             {"n_embd", heads * edgy(3, 16)},
                             {"n_inner", edgy(1, 70)},
                             {"n_layer", between(1, 3)},
                             {"n_head", heads},
                             {"n_positions", one_of({160, 161})},
                             {"layer_norm_epsilon", one_of({1e-5, 1e-6})},
                             {"attn_pdrop", 0},
                             {"embd_pdrop", 0},
                             {"resid_pdrop", 0}});
  }

  Json loss() {
    Json keys{{"weighting", one_of({"token", "sequence"})},
              {"initial_scale", one_of({65536, 65536, 1024, 1, 3, 16777216})},
              {"growth_interval", one_of({1, 2, 2000})}};
    if (one_in(4)) {
      keys.update({{"name", "policy_gradient"},
                   {"epsilon", one_of({0.2, 0.2, 0.01, 2})},
                   {"epsilon_high", one_of({0.2, 0.28, 0.01, 10})}});
    } else {
      keys.update({{"label_smoothing", one_of({0, 0, 0, 0.1, 0.9})},
                   {"z_loss", one_of({0, 0, 0, 1e-4, 0.1})}});
    }
    return keys;
  }

  Json optimizer() {
    Json keys{
        {"name", one_of({"lamb", "lamb", "adamw"})},
        {"variant", one_of({"optax", "apex", "colossalai", "deepspeed"})},
        {"lr", one_of({1e-3, 1e-3, 1e-2, 0.1, 1e-5, 0})},
        {"schedule", one_of({"constant", "linear", "cosine"})},
        {"warmup_steps", one_of({0, 0, 1, 2, 9})},
        {"betas", Json::array({one_of({0.9, 0.9, 0.5, 0}), one_of({0.999, 0.95, 0.9999, 0})})},
        {"eps", one_of({1e-6, 1e-8, 1e-3})},
        {"weight_decay", one_of({0, 0.01, 0.1})}};
    if (one_in(2)) keys["no_decay"] = Json::array({"*.bias", one_of({"*norm*", "*ln_*", "*"})});
    if (one_in(2)) keys["clip_norm"] = one_of({1, 0.01, 100});
    return keys;
  }

  Json zero() {
    return {{"ranks", one_in(3) ? 1 : between(2, kMostRanks)},
            {"stage", between(0, 3)},
            {"offload", one_in(2)},
            {"overlap", !one_in(4)},
            {"late_copies", one_in(2)},
            {"timeout_seconds", kTimeoutSeconds}};
  }

  void add_data(Json& keys) {
    const int64_t longest = one_in(4)   ? between(1, 3)
                            : one_in(6) ? between(65, 160)
                                        : between(4, 40);
    keys["data"] = {{"limit", one_in(2) ? edgy(1, 12) : 64},
                    {"shuffle", one_in(2)},
                    {"min_length", one_in(2) ? 1 : edgy(1, longest)},
                    {"max_length", longest},
                    {"masking", one_of({"prompts", "none", "documents"})}};
    keys["batch"] = {{"documents", edgy(1, 10)},
                     {"micro_batch_tokens", edgy(longest, 4 * longest)},
                     {"packing", !one_in(4)},
                     {"share_prefixes", !one_in(5)}};
    if (one_in(2))
      keys["data"].update({{"group_size", between(2, 10)}, {"prompt_length", edgy(1, longest)}});
  }

  void add_events(Json& keys) {
    int64_t ranks = keys["zero"]["ranks"];
    for (int64_t step = 0; step < keys["steps"]; ++step) {
      Json event{{"after_step", step}};
      if (keys["precision"] == "fp16" && one_in(6)) {
        event.update({{"do", "overflow"}, {"rank", between(0, ranks - 1)}});
      } else if (one_in(7)) {
        ranks = one_in(2) ? ranks : between(1, kMostRanks);
        event.update({{"do", "restart"}, {"ranks", ranks}, {"stage", between(0, 3)}});
      } else if (one_in(40)) {
        const bool in_save = one_in(2);
        event.update(
            {{"do", "kill"}, {"rank", in_save ? 0 : between(0, ranks - 1)}, {"in_save", in_save}});
      } else {
        continue;
      }
      keys["events"].push_back(event);
    }
  }

  std::mt19937_64 random_;
};

}  // namespace

Json random_scenario(int64_t seed, int64_t index) { return Generator(seed, index).scenario(); }

}  // namespace twinstep

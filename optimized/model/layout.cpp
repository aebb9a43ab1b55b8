#include "optimized/model/layout.h"

#include <map>

namespace twinstep::optimized {
namespace {

using Names = std::vector<std::string>;

class BucketBuilder {
 public:
  explicit BucketBuilder(const ModelSpec& model) : model_(model) {
    for (const Parameter& parameter : parameters_of(model)) by_name_[parameter.name] = parameter;
  }

  void begin_bucket(std::string prefix) {
    buckets_.emplace_back();
    prefix_ = std::move(prefix);
    offset_ = 0;
  }

  /// Appends that tensor of each module, as one tensor joined along the first dimension.
  Slot place(const Names& modules, const std::string& tensor) {
    Slot slot{.offset = offset_};
    for (const std::string& module : modules) {
      const auto found = by_name_.find(std::string(prefix_).append(module).append(tensor));
      if (found == by_name_.end()) continue;
      const Parameter& parameter = buckets_.back().emplace_back(found->second);
      offset_ += parameter.size();
      const int64_t rows_so_far = slot.shape.empty() ? 0 : slot.shape[0];
      slot.shape = parameter.shape;
      slot.shape[0] += rows_so_far;
    }
    slot.strides = slot.shape.size() == 2 ? std::vector{slot.shape[1], 1L} : std::vector{1L};
    return slot;
  }

  Layer layer(const Names& modules) {
    return {.weight = place(modules, ".weight"), .bias = place(modules, ".bias")};
  }

  Layer linear(const Names& modules) {
    Layer linear = layer(modules);
    if (model_.family == Family::llama) linear.weight = transposed(linear.weight);
    return linear;
  }

  static Slot transposed(const Slot& matrix) {
    return {
        matrix.offset, {matrix.shape[1], matrix.shape[0]}, {matrix.strides[1], matrix.strides[0]}};
  }

  std::vector<std::vector<Parameter>> finish() { return std::move(buckets_); }

 private:
  const ModelSpec& model_;
  std::map<std::string, Parameter> by_name_;
  std::vector<std::vector<Parameter>> buckets_;
  std::string prefix_;
  int64_t offset_ = 0;
};

BlockLayout llama_block(BucketBuilder& builder, int64_t layer) {
  builder.begin_bucket("model.layers." + std::to_string(layer) + ".");
  return {.attention_norm = builder.layer({"input_layernorm"}),
          .qkv = builder.linear({"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}),
          .attention_out = builder.linear({"self_attn.o_proj"}),
          .mlp_norm = builder.layer({"post_attention_layernorm"}),
          .mlp_in = builder.linear(Names{"mlp.gate_proj", "mlp.up_proj"}),
          .mlp_out = builder.linear({"mlp.down_proj"})};
}

BlockLayout gpt2_block(BucketBuilder& builder, int64_t layer) {
  builder.begin_bucket("transformer.h." + std::to_string(layer) + ".");
  return {.attention_norm = builder.layer({"ln_1"}),
          .qkv = builder.linear({"attn.c_attn"}),
          .attention_out = builder.linear({"attn.c_proj"}),
          .mlp_norm = builder.layer({"ln_2"}),
          .mlp_in = builder.linear({"mlp.c_fc"}),
          .mlp_out = builder.linear({"mlp.c_proj"})};
}

}  // namespace

ModelLayout::ModelLayout(const ModelSpec& model) {
  const bool llama = model.family == Family::llama;
  BucketBuilder builder(model);

  builder.begin_bucket("");
  token_embedding = builder.place({llama ? "model.embed_tokens" : "transformer.wte"}, ".weight");
  position_embedding = builder.place({"transformer.wpe"}, ".weight");

  for (int64_t layer = 0; layer < model.layers; ++layer) {
    block = llama ? llama_block(builder, layer) : gpt2_block(builder, layer);
  }

  builder.begin_bucket("");
  final_norm = builder.layer({llama ? "model.norm" : "transformer.ln_f"});
  head.weight = BucketBuilder::transposed(model.tied_head ? token_embedding
                                                          : builder.place({"lm_head"}, ".weight"));
  buckets = builder.finish();
}

}  // namespace twinstep::optimized

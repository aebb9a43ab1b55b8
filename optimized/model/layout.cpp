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

  /// Appends `tensor` of each module that has it, as one tensor joined along the first dimension.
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
    if (!model_.names.inputs_first) linear.weight = transposed(linear.weight);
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

BlockLayout place_block(BucketBuilder& builder, const ModuleNames& names) {
  return {.attention_norm = builder.layer({names.attention_norm}),
          .qkv = builder.linear(names.qkv),
          .q_norm = builder.layer({names.q_norm}),
          .k_norm = builder.layer({names.k_norm}),
          .attention_out = builder.linear({names.attention_out}),
          .attention_post_norm = builder.layer({names.attention_post_norm}),
          .mlp_norm = builder.layer({names.mlp_norm}),
          .mlp_in = builder.linear(names.mlp_in),
          .mlp_out = builder.linear({names.mlp_out}),
          .mlp_post_norm = builder.layer({names.mlp_post_norm})};
}

}  // namespace

ModelLayout::ModelLayout(const ModelSpec& model) {
  const ModuleNames& names = model.names;
  BucketBuilder builder(model);

  builder.begin_bucket("");
  token_embedding = builder.place({names.token_embedding}, ".weight");
  position_embedding = builder.place({names.position_embedding}, ".weight");

  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    builder.begin_bucket(names.layer(layer));
    blocks.push_back(place_block(builder, names));
  }

  builder.begin_bucket("");
  final_norm = builder.layer({names.final_norm});
  head.weight = BucketBuilder::transposed(model.tied_head ? token_embedding
                                                          : builder.place({names.head}, ".weight"));
  buckets = builder.finish();
}

}  // namespace twinstep::optimized

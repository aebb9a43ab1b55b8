#include "harness/judge/modules/operations.h"

#include "reference/objectives/objective.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

namespace twinstep {
namespace {

using reference::Model;

// Each is computed whole and alone, and gives the rows that no earlier one has.
template <typename Apply>
at::Tensor for_each_document(const at::Tensor& x, const TappedPart& part, const Apply& apply) {
  std::vector<at::Tensor> results;
  results.reserve(part.rows.documents.size());
  for (const auto& [rows, shared] : part.rows.documents)
    results.push_back(apply(x.index_select(0, rows)).slice(0, shared));
  return at::cat(results);
}

Operation norm_operation(const std::string& module, Point in, Point out,
                         std::optional<Point> beside = {}) {
  return {.module = module,
          .in = in,
          .out = out,
          .apply = [module](Model& model, const at::Tensor& x) { return model.norm(module, x); },
          .beside = beside};
}

// Several modules side by side are one product, whose input's gradient is their parent's.
Operation linear_operation(const std::string& layer, const std::vector<std::string>& modules,
                           Point in, Point out, const std::vector<int64_t>& widths = {}) {
  const auto apply = [layer, modules](Model& model, const at::Tensor& x) {
    std::vector<at::Tensor> results;
    results.reserve(modules.size());
    for (const std::string& each : modules) results.push_back(model.linear(layer + each, x));
    return at::cat(results, 1);
  };
  if (modules.size() == 1)
    return {.module = layer + modules[0], .in = in, .out = out, .apply = apply};
  Operation operation{
      .module = parent_of(layer + modules[0]), .in = in, .out = out, .apply = apply, .outputs = {}};
  int64_t begin = 0;
  for (size_t i = 0; i < modules.size(); begin += widths[i++])
    operation.outputs.push_back({layer + modules[i], "output", begin, begin + widths[i]});
  return operation;
}

class BlockOperations {
 public:
  BlockOperations(const ModelSpec& model, const TappedPart& part, const TappedPart& late)
      : part_(part),
        late_(late),
        index_(part.index - 1),
        spec_(model.layers[index_]),
        names_(model.names),
        layer_(names_.layer(index_)) {}

  std::vector<Operation> all() {
    using enum Point;
    const int64_t keys = spec_.attention.kv_heads * spec_.attention.head_dim;
    const std::vector widths{spec_.attention.heads * spec_.attention.head_dim, keys, keys};
    all_.push_back(norm_operation(layer_ + names_.attention_norm, input, attention_normed, middle));
    all_.push_back(linear_operation(layer_, names_.qkv, attention_normed, qkv, widths));
    if (!part_.rows.documents.empty()) add_attention(widths);
    add_end(names_.attention_out, names_.attention_post_norm,
            {attended, attention_projected, attention_branch, input, middle});

    all_.push_back(norm_operation(layer_ + names_.mlp_norm, middle, mlp_normed, output));
    all_.push_back(linear_operation(layer_, names_.mlp_in, mlp_normed, preactivation,
                                    {spec_.mlp.size, spec_.mlp.size}));
    all_.push_back({.module = parent_of(layer_ + names_.mlp_out),
                    .in = preactivation,
                    .out = activated,
                    .apply = [&mlp = spec_.mlp](Model&, const at::Tensor& x) {
                      return Model::activate(mlp, x.split(mlp.size, 1));
                    }});
    add_end(names_.mlp_out, names_.mlp_post_norm,
            {activated, mlp_projected, mlp_branch, middle, output});
    for (Operation& each : all_) {
      const bool in_attention = each.in == attention_normed || each.in == attended;
      const bool in_mlp = each.in == mlp_normed || each.in == activated;
      each.is_late = each.out > attended;
      each.has_bias = (in_attention && (spec_.attention.qkv_bias || spec_.attention.out_bias)) ||
                      (in_mlp && spec_.mlp.bias);
    }
    return all_;
  }

 private:
  // The queries' and the keys' gradients may be far smaller than the values'.
  void add_attention(const std::vector<int64_t>& widths) {
    const std::string module = parent_of(layer_ + names_.attention_out);
    const auto apply = [&part = part_, index = index_, widths](Model& model, const at::Tensor& x) {
      return for_each_document(
          x, part, [&](const at::Tensor& rows) { return model.mix(index, rows.split(widths, 1)); });
    };
    const int64_t keys_end = widths[0] + widths[1];
    all_.push_back({.module = module,
                    .in = Point::qkv,
                    .out = Point::attended,
                    .apply = apply,
                    .inputs = {{module, "queries' gradient", 0, widths[0]},
                               {module, "keys' gradient", widths[0], keys_end},
                               {module, "values' gradient", keys_end}},
                    .attends = true});
  }

  // The last product of a sublayer, any post norm, and the addition to the stream.
  void add_end(const std::string& linear, const std::string& post_norm,
               const std::array<Point, 5>& points) {
    const auto [in, projected, branch, stream, sum] = points;
    all_.push_back(linear_operation(layer_, {linear}, in, spec_.post_norms ? projected : branch));
    if (spec_.post_norms) all_.push_back(norm_operation(layer_ + post_norm, projected, branch));
    all_.push_back({.module = parent_of(layer_),
                    .in = branch,
                    .out = sum,
                    .apply = [&before = late_.values.at(stream)](Model&, const at::Tensor& x) {
                      return x + before;
                    }});
  }

  const TappedPart& part_;
  const TappedPart& late_;
  size_t index_;
  const LayerSpec& spec_;
  const ModuleNames& names_;
  std::string layer_;
  std::vector<Operation> all_;
};

}  // namespace

std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

std::vector<Operation> operations_of(const TrainingSpec& spec, const TappedPart& part,
                                     const TappedPart& late) {
  const ModuleNames& names = spec.model.names;
  if (part.index == 0) {
    if (part.rows.documents.empty()) return {};
    const auto embed = [&part](Model& model, const at::Tensor&) {
      return for_each_document(part.rows.ids, part,
                               [&](const at::Tensor& ids) { return model.embed(ids); });
    };
    return {{.module = spec.model.learned_positions ? parent_of(names.token_embedding)
                                                    : names.token_embedding,
             .apply = embed}};
  }
  if (part.index <= spec.model.layers.size()) return BlockOperations(spec.model, part, late).all();
  return {norm_operation(names.final_norm, Point::input, Point::head_normed),
          {.module = names.head,
           .in = Point::head_normed,
           .out = Point::logits,
           .apply = [](Model& model, const at::Tensor& x) { return model.head(x); }},
          {.in = Point::logits,
           .apply =
               [&](Model&, const at::Tensor& x) {
                 return reference::target_losses(spec.objective, x,
                                                 {part.rows.ids, part.rows.rollouts});
               },
           .inputs = {{.quantity = "loss's gradient at the logits"}},
           .is_loss = true}};
}

}  // namespace twinstep

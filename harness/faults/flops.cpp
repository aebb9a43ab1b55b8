#include "harness/faults/fault.h"

#include <ATen/ops/zeros.h>

#include <numeric>

namespace twinstep::faults {
namespace {

/// A formula for `needed` as trainers write it. It is right until a fault changes a field.
struct Formula {
  explicit Formula(const ModelSpec& model)
      : head_weights(model.vocab_size * model.hidden_size), layers(model.layers) {
    for (const Parameter& parameter : parameters_of(model)) {
      if (parameter.role == ParameterRole::matrix) block_weights += parameter.size();
    }
  }

  FlopCount operator()(const MicroBatch& batch) const {
    FlopCount multiply_adds = FlopCount(head_weights) * std::ssize(batch.target_rows);
    for (const int64_t n : lengths(batch)) {
      multiply_adds += FlopCount(n) * block_weights;
      for (const LayerSpec& layer : layers) {
        const AttentionSpec& attention = layer.attention;
        multiply_adds += FlopCount(2 * attention.heads * attention.head_dim) *
                         attended_pairs(n, attention.window.value_or(n));
      }
    }
    return 6 * multiply_adds;
  }

  int64_t block_weights = 0;  // that every token is multiplied by
  int64_t head_weights;       // and every target
  std::vector<LayerSpec> layers;
  std::function<std::vector<int64_t>(const MicroBatch&)> lengths = &MicroBatch::lengths;
};

void count_by(Assembly& assembly, const Formula& formula) {
  wrap(assembly.parts.flop_counter, [formula](auto& count, const MicroBatch& batch) {
    Flops flops = count(batch);
    flops.needed = formula(batch);
    return flops;
  });
}

// Each module's parameters are counted, so a tied matrix counts for the embedding and for the head.
void tied_embedding_counted_twice(Assembly& assembly) {
  Formula formula(assembly.spec.model);
  const int holders = assembly.spec.model.tied_head ? 2 : 1;
  formula.head_weights *= holders;
  count_by(assembly, formula);
}

void embedding_lookup_counted_as_matmul(Assembly& assembly) {
  const ModelSpec& model = assembly.spec.model;
  const int64_t lookup = model.vocab_size * model.hidden_size;
  Formula formula(model);
  formula.head_weights = lookup + (model.tied_head ? 0 : formula.head_weights);
  count_by(assembly, formula);
}

void glu_third_matrix_missed(Assembly& assembly) {
  const ModelSpec& model = assembly.spec.model;
  Formula formula(model);
  for (const LayerSpec& layer : model.layers) {
    if (layer.mlp.gated) formula.block_weights -= model.hidden_size * layer.mlp.size;
  }
  count_by(assembly, formula);
}

void packed_attention_full_square(Assembly& assembly) {
  if (!assembly.spec.batch.packing) return;
  Formula formula(assembly.spec.model);
  formula.lengths = [](const MicroBatch& batch) { return std::vector{std::ssize(batch.tokens)}; };
  count_by(assembly, formula);
}

void padded_length_counted(Assembly& assembly) {
  int64_t longest = 0;
  for (int64_t i = 0; i < assembly.corpus.size(); ++i) {
    longest = std::max(longest, assembly.corpus.document(i).length());
  }
  Formula formula(assembly.spec.model);
  formula.lengths = [longest](const MicroBatch& batch) {
    return std::vector(batch.lengths.size(), longest);
  };
  count_by(assembly, formula);
}

void flop_counter_lost_on_resume(Assembly& assembly) {
  if (assembly.start.progress) assembly.start.progress->flops = {};
}

// Every rank takes the total for its own share, and the shares are added up.
void flops_times_world_size_on_resume(Assembly& assembly) {
  if (!assembly.start.progress) return;
  Flops& total = assembly.start.progress->flops;
  total = StepSums{.flops = total}.over_ranks(assembly.group).flops;
}

// Exact below 2^64.
at::Scalar scalar_of(FlopCount count) {
  const FlopCount::Digits digits = count.digits();
  if (digits[2] > 0 || digits[3] > 0) return count.approximate();
  return static_cast<uint64_t>(std::stoull(count.decimal()));
}

// The running total is held in an int64 tensor, and a micro-batch counts for what that gains.
void flop_counter_int64_overflow(Assembly& assembly) {
  const Start& start = assembly.start;
  const at::Tensor total = at::zeros({}, at::kLong);
  total.fill_(
      scalar_of(start.progress ? start.progress->flops.needed : assembly.spec.earlier_flops));
  wrap(assembly.parts.flop_counter, [total](auto& count, const MicroBatch& batch) {
    Flops flops = count(batch);
    const auto before = total.item<int64_t>();
    total.fill_(scalar_of(flops.needed + before));
    flops.needed = total.item<int64_t>() - before;
    return flops;
  });
}

}  // namespace

std::vector<Fault> flop_faults() {
  return {{"tied-embedding-counted-twice", tied_embedding_counted_twice},
          {"embedding-lookup-counted-as-matmul", embedding_lookup_counted_as_matmul},
          {"glu-third-matrix-missed", glu_third_matrix_missed},
          {"packed-attention-full-square", packed_attention_full_square},
          {"padded-length-counted", padded_length_counted},
          {"flop-counter-lost-on-resume", flop_counter_lost_on_resume},
          {"flops-times-world-size-on-resume", flops_times_world_size_on_resume},
          {"flop-counter-int64-overflow", flop_counter_int64_overflow}};
}

}  // namespace twinstep::faults

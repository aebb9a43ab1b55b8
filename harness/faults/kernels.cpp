#include "harness/faults/broken_kernels.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <bit>

namespace twinstep::faults {
namespace {

at::Tensor standardized(const Norm& norm) {
  return (norm.input - norm.statistics.narrow(-1, 0, 1)) * norm.statistics.narrow(-1, 1, 1);
}

/// Sums the rows' terms of the gain's gradient in its own way.
struct GainSummedBy : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  virtual at::Tensor sum(const at::Tensor& terms) = 0;

  void norm_backward(const Norm& norm, const NormGradients& d) override {
    d.gain.add_(sum(d.out * standardized(norm)));
    NormGradients rest = d;
    rest.gain = d.gain.clone();
    right.norm_backward(norm, rest);
  }
};

struct GainSummedInBf16 final : GainSummedBy {
  using GainSummedBy::GainSummedBy;
  at::Tensor sum(const at::Tensor& terms) override {
    const at::Tensor total = terms.new_zeros({terms.size(1)}, at::kBFloat16);
    for (const at::Tensor& row : terms.to(at::kBFloat16).unbind()) total.add_(row);
    return total;
  }
};

struct GainMissesLastTile final : GainSummedBy {
  using GainSummedBy::GainSummedBy;
  static constexpr int64_t kTile = 16;
  at::Tensor sum(const at::Tensor& terms) override {
    return terms.narrow(0, 0, terms.size(0) / kTile * kTile).sum(0);
  }
};

struct NormOverwritesItsGradient final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  void norm_backward(const Norm& norm, const NormGradients& d) override {
    right.norm_backward(norm, d);
    if (!d.accumulate) d.out.copy_(d.input);
  }
};

struct ResidualGradientThroughNorm final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  void norm_backward(const Norm& norm, const NormGradients& d) override {
    if (d.accumulate) {
      d.out.add_(d.input);
      d.input.zero_();
    }
    right.norm_backward(norm, d);
  }
};

struct MeanSubtractedTwice final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  void norm_backward(const Norm& norm, const NormGradients& d) override {
    const at::Tensor mean = (d.out * norm.gain()).mean(-1, /*keepdim=*/true);
    right.norm_backward(norm, d);
    if (norm.bias_w.defined()) d.input.sub_(mean * norm.statistics.narrow(-1, 1, 1));
  }
};

// The lanes up to the next power of two hold zeros, which are centred and squared like the others.
struct VarianceCountsPadding final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  void norm(const Norm& norm, const Residual& terms, const at::Tensor& out) override {
    right.norm(norm, terms, out);
    const auto width = static_cast<uint64_t>(out.size(1));
    if (!norm.bias_w.defined() || std::has_single_bit(width)) return;
    const double padding =
        static_cast<double>(std::bit_ceil(width) - width) / static_cast<double>(width);
    const at::Tensor inverse = norm.statistics.select(-1, 1);
    inverse.copy_((inverse.pow(-2) + padding * norm.statistics.select(-1, 0).square()).rsqrt());
    out.copy_(standardized(norm) * norm.gain() + norm.bias_w);
  }
};

template <void (*change)(Norm&)>
struct NormWith final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  static Norm changed(Norm norm) {
    change(norm);
    return norm;
  }
  void norm(const Norm& norm, const Residual& terms, const at::Tensor& out) override {
    right.norm(changed(norm), terms, out);
  }
  void norm_backward(const Norm& norm, const NormGradients& d) override {
    right.norm_backward(changed(norm), d);
  }
};

void no_offset(Norm& norm) { norm.gain_offset = 0; }
void fixed_eps(Norm& norm) { norm.eps = 1e-6; }

// The product that follows a gated activation's backward, and gives an input's gradient.
struct InputGradientLosesUp final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  void activate_backward(Activation kind, const at::Tensor& input, const at::Tensor& d_out,
                         const at::Tensor& d_input_w) override {
    right.activate_backward(kind, input, d_out, d_input_w);
    is_next = input.size(1) > d_out.size(1);
  }
  void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
              bool accumulate) override {
    if (!accumulate && std::exchange(is_next, false)) a_w.chunk(2, 1)[1].zero_();
    right.matmul(out, a_w, b_w, accumulate);
  }
  bool is_next = false;
};

class AnglesInBf16 final : public BrokenKernels {
 public:
  explicit AnglesInBf16(const Assembly& assembly)
      : BrokenKernels(assembly),
        rope_(assembly.spec.model.layers[0].attention.rope.value_or(RopeSpec{})) {}

  void begin(const MicroBatch& batch) override {
    const at::Tensor frequencies =
        at::pow(rope_.theta, -at::arange(0, rope_.width, 2, at::kFloat) / rope_.width);
    const at::Tensor angles = at::tensor(batch.positions)
                                  .to(at::kBFloat16)
                                  .outer(frequencies.to(at::kBFloat16))
                                  .to(at::kFloat);
    cos_sin_ = at::cat({angles.cos(), angles.sin()}, 1);
  }
  void prepare_heads(const HeadSteps& steps, const at::Tensor& qkv) override {
    if (steps.cos_sin.defined()) steps.cos_sin.copy_(cos_sin_);  // which backward reads too
    right.prepare_heads(steps, qkv);
  }

 private:
  RopeSpec rope_;
  at::Tensor cos_sin_;
};

struct WindowOneTooWide final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  void attend(Attention& attention) override {
    if (attention.window < INT64_MAX) ++attention.window;
    right.attend(attention);
  }
};

struct BackwardIgnoresWindow final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  HeadViews attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv) override {
    Attention unbounded = attention;
    unbounded.window = INT64_MAX;
    return right.attend_backward(unbounded, d_output, d_qkv);
  }
};

// A second kernel takes over for many indices, and does not leave the padding token out.
struct PaddingRowGetsGradient final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  static constexpr int64_t kMostForFirstKernel = 768;
  void add_rows(const at::Tensor& table, const at::Tensor& indices, const at::Tensor& order,
                const at::Tensor& rows, double scale) override {
    const bool many = indices.numel() > kMostForFirstKernel;
    right.add_rows(table, indices, many ? indices.argsort(/*stable=*/true, 0) : order, rows, scale);
  }
};

struct EmbeddingSummedInBf16 final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  void add_rows(const at::Tensor& table, const at::Tensor& indices, const at::Tensor& order,
                const at::Tensor& rows, double scale) override {
    const at::Tensor sums = at::zeros_like(table, at::kBFloat16);
    for (const at::Tensor& row : order.unbind()) {
      const auto i = row.item<int64_t>();
      sums[indices[i].item<int64_t>()].add_((rows[i] * scale).to(at::kBFloat16));
    }
    table.add_(sums);
  }
};

struct FirstWeightForAll final : BrokenKernels {
  using BrokenKernels::BrokenKernels;
  void loss(const ObjectiveSpec& objective, const at::Tensor& logits, const Targets& targets,
            const at::Tensor& losses, const at::Tensor& d_logits_w) override {
    targets.weights.copy_(targets.weights[0].clone());
    right.loss(objective, logits, targets, losses, d_logits_w);
  }
};

}  // namespace

std::vector<Fault> kernel_faults() {
  return {{"gain-gradient-summed-in-bf16", use_kernels<GainSummedInBf16>},
          {"gain-gradient-misses-last-tile", use_kernels<GainMissesLastTile>},
          {"norm-overwrites-its-gradient", use_kernels<NormOverwritesItsGradient>},
          {"residual-gradient-through-norm", use_kernels<ResidualGradientThroughNorm>},
          {"layernorm-mean-subtracted-twice", use_kernels<MeanSubtractedTwice>},
          {"layernorm-variance-counts-padding", use_kernels<VarianceCountsPadding>},
          {"gemma-norm-without-offset", use_kernels<NormWith<no_offset>>},
          {"norm-eps-hard-coded", use_kernels<NormWith<fixed_eps>>},
          {"swiglu-input-gradient-loses-a-term", use_kernels<InputGradientLosesUp>},
          {"rotary-angles-in-bf16", use_kernels<AnglesInBf16>},
          {"window-one-too-wide", use_kernels<WindowOneTooWide>},
          {"attention-backward-ignores-window", use_kernels<BackwardIgnoresWindow>},
          {"padding-row-gets-gradient", use_kernels<PaddingRowGetsGradient>},
          {"embedding-gradient-summed-in-bf16", use_kernels<EmbeddingSummedInBf16>},
          {"first-targets-weight-for-all", use_kernels<FirstWeightForAll>}};
}

}  // namespace twinstep::faults

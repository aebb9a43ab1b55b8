#include "harness/testing/conformance/optimizer_step.h"

#include "optimized/optimizer/update_rule.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

namespace twinstep::testing {
namespace {

using namespace twinstep::optimized;

/// One tensor of the optimizer, with what a step makes of it.
struct StepTensor {
  StepTensor(Trial& t, int64_t size, float decay, const UpdateRule& rule)
      : w(t.random({size}, at::kFloat)),
        m(t.random({size}, at::kFloat)),
        v(t.place(t.normal({size}).square() + 0.1, at::kFloat)),
        gradient(t.random({size}, at::kFloat)),
        working(t.blank({size}, t.working)),
        decay(decay),
        gradient_squares(exact(gradient).square().sum().item<double>()) {
    const StepCoefficients& c = rule.coefficients();
    const at::Tensor g = c.gradient_scale * exact(gradient);
    new_m = c.beta1 * exact(m) + c.m_rate * g;
    new_v = c.beta2 * exact(v) + c.v_rate * g.square();
    const at::Tensor u =
        c.m_scale * new_m / ((c.v_scale * new_v).sqrt() + c.eps) + decay * exact(w);
    const SquaredNorms norms{exact(w).square().sum().item<double>(),
                             u.square().sum().item<double>()};
    new_w = exact(w) - rule.step_size(norms, decay) * u;
  }

  StepSlice slice() const {
    return {w.data_ptr<float>(),
            m.data_ptr<float>(),
            v.data_ptr<float>(),
            gradient.data_ptr<float>(),
            working.data_ptr(),
            w.numel(),
            decay};
  }

  at::Tensor w, m, v, gradient, working;
  float decay;
  double gradient_squares;
  at::Tensor new_w, new_m, new_v;
};

// Returns the gradient's squares.
double take_step(StepKernels& kernels, std::vector<StepSlice> slices, const UpdateRule& rule,
                 Precision working, bool resident) {
  if (const std::optional<TrustRule> trust = rule.trust_rule(); resident && trust) {
    const std::unique_ptr<ResidentStep> table = kernels.make_resident(slices, working);
    const auto squares = table->gradient_squares().item<double>();
    table->advance_moments(rule.coefficients());
    table->apply(*trust);
    return squares;
  }
  const double squares = kernels.gradient_squares(slices);
  const std::vector<SquaredNorms> norms = kernels.advance_moments(slices, rule.coefficients());
  for (size_t i = 0; i < slices.size(); ++i) {
    slices[i].step_size = rule.step_size(norms[i], slices[i].decay);
  }
  kernels.apply(slices, working);
  return squares;
}

}  // namespace

void optimizer_step(Trial& t) {
  StepKernels& kernels = t.backend.step_kernels(Place::device);
  for (int number = 0; number < 8; ++number) {
    t.begin(fmt::format("step {}", number), number % 3);
    const UpdateRule rule({.variant = static_cast<LambVariant>(number / 2)}, 3, 0.25, 0.37, 1);
    std::vector<StepTensor> tensors;
    std::vector<StepSlice> slices;
    double squares = 0;
    for (const int64_t size : {1, 0, 3, 4, 1029, 70'001, 17}) {
      slices.push_back(tensors.emplace_back(t, size, size % 3 == 0 ? 0 : 0.125F, rule).slice());
      squares += tensors.back().gradient_squares;
    }
    const bool resident = number % 2 == 0 && kernels.can_be_resident();
    const double measured = take_step(kernels, slices, rule, t.precision, resident);
    t.expect("the gradient's squares", at::tensor(measured), at::tensor(squares), 0);
    for (const StepTensor& each : tensors) {
      t.expect("m", each.m, each.new_m, 1e-6);
      t.expect("v", each.v, each.new_v, 1e-6);
      t.expect("w", each.w, each.new_w, 2e-6);
      // As a difference, since the judge holds these to the bit.
      t.expect("the working weights' error", exact(each.working) - exact(each.w.to(t.working)),
               at::zeros(each.w.sizes(), at::kDouble), 0);
    }
  }
}

}  // namespace twinstep::testing

#include "optimized/backend/cpu/simd/rows.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/backend/cpu/simd/rows.cpp"
#include <hwy/foreach_target.h>

#include "optimized/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace twinstep::optimized::simd::HWY_NAMESPACE {
namespace {

/// The mean of term(i, lanes) over [0, size).
template <typename Term>
HWY_INLINE float mean_of(int64_t size, const Term& term) {
  Vec sum = zeros();
  for_each_vector(size,
                  [&](int64_t i, auto lanes) { sum += or_else(term(i, lanes), lanes, zeros()); });
  return sum_of_lanes(sum) / static_cast<float>(size);
}

/// Writes value(i, lanes) to the first `size` elements of `out`.
template <typename Value>
HWY_INLINE void fill(WorkingRow out, int64_t size, const Value& value) {
  with_type(out.precision, [&]<typename T>(T) {
    for_each_vector(size, [&](int64_t i, auto lanes) {
      store(value(i, lanes), static_cast<T*>(out.data) + i, lanes);
    });
  });
}

void run_add(const float* a, const float* b, float factor, int64_t size, float* out) {
  for_each_vector(size, [&](int64_t i, auto lanes) {
    store(hn::MulAdd(load(b + i, lanes), splat(factor), load(a + i, lanes)), out + i, lanes);
  });
}

void run_norm(const NormRow& row, float eps, WorkingRow out) {
  const auto input = [&](int64_t i, auto lanes) { return load(row.input + i, lanes); };
  const float mean = row.bias != nullptr ? mean_of(row.width, input) : 0;
  const float variance = mean_of(row.width, [&](int64_t i, auto lanes) {
    const Vec centred = input(i, lanes) - splat(mean);
    return centred * centred;
  });
  const float inverse_deviation = 1 / std::sqrt(variance + eps);
  row.statistics[0] = mean;
  row.statistics[1] = inverse_deviation;

  fill(out, row.width, [&](int64_t i, auto lanes) {
    const Vec z = (input(i, lanes) - splat(mean)) * splat(inverse_deviation);
    const Vec shift = row.bias != nullptr ? load(row.bias + i, lanes) : zeros();
    return hn::MulAdd(z, load(row.gain + i, lanes), shift);
  });
}

// With z the standardized input and dz = gain * d_out:
//   d_input = (dz - mean(dz) - z * mean(dz * z)) / deviation, without mean(dz) for RMSNorm.
void run_norm_backward(const NormRow& row, const float* d_out, float* d_input, bool accumulate,
                       float* d_gain, float* d_bias) {
  const float mean = row.statistics[0];
  const float inverse_deviation = row.statistics[1];
  const auto z = [&](int64_t i, auto lanes) {
    return (load(row.input + i, lanes) - splat(mean)) * splat(inverse_deviation);
  };
  const auto dz = [&](int64_t i, auto lanes) {
    return load(d_out + i, lanes) * load(row.gain + i, lanes);
  };
  const float shift = d_bias != nullptr ? mean_of(row.width, dz) : 0;
  const float along_z =
      mean_of(row.width, [&](int64_t i, auto lanes) { return dz(i, lanes) * z(i, lanes); });

  for_each_vector(row.width, [&](int64_t i, auto lanes) {
    const Vec across = dz(i, lanes) - splat(shift) - z(i, lanes) * splat(along_z);
    const Vec dy = load(d_out + i, lanes);
    const Vec gain_sum = hn::MulAdd(dy, z(i, lanes), load(d_gain + i, lanes));
    const Vec earlier = accumulate ? load(d_input + i, lanes) : zeros();
    store(hn::MulAdd(across, splat(inverse_deviation), earlier), d_input + i, lanes);
    store(gain_sum, d_gain + i, lanes);
    if (d_bias != nullptr) store(load(d_bias + i, lanes) + dy, d_bias + i, lanes);
  });
}

void run_rotate(float* heads, int64_t count, int64_t head_dim, int64_t pairs, const float* cos_sin,
                float sign) {
  for (float* head = heads; head < heads + count * head_dim; head += head_dim) {
    for_each_vector(pairs, [&](int64_t i, auto lanes) {
      const Vec cos = load(cos_sin + i, lanes);
      const Vec sin = load(cos_sin + pairs + i, lanes) * splat(sign);
      const Vec x = load(head + i, lanes);
      const Vec y = load(head + pairs + i, lanes);
      store(x * cos - y * sin, head + i, lanes);
      store(y * cos + x * sin, head + pairs + i, lanes);
    });
  }
}

HWY_INLINE Vec sigmoid(Vec x) {
  constexpr float kLargestExponent = 88;  // exp of it still fits fp32
  return splat(1) / (splat(1) + exp(hn::Min(hn::Neg(x), splat(kLargestExponent))));
}

// Both activations are f(x) = x s with s = sigmoid(t(x)), so f'(x) = s + f(x) t'(x) (1 - s).
struct Silu {
  static HWY_INLINE Vec t(Vec x) { return x; }
  static HWY_INLINE Vec slope(Vec) { return splat(1); }
};

// x (1 + tanh(u)) / 2 = x sigmoid(2u)
struct Gelu {
  static constexpr float kLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715F;

  static HWY_INLINE Vec t(Vec x) { return x * hn::MulAdd(x * x, splat(kCubic), splat(kLinear)); }
  static HWY_INLINE Vec slope(Vec x) {
    return hn::MulAdd(x * x, splat(3 * kCubic), splat(kLinear));
  }
};

template <typename Function>
void activate_by(ActivationShape shape, const float* input, WorkingRow out) {
  fill(out, shape.width, [&](int64_t i, auto lanes) {
    const Vec x = load(input + i, lanes);
    const Vec f = x * sigmoid(Function::t(x));
    return shape.gated ? f * load(input + shape.width + i, lanes) : f;
  });
}

template <typename Function>
void activate_backward_by(ActivationShape shape, const float* input, const float* d_out,
                          WorkingRow d_input) {
  with_type(d_input.precision, [&]<typename T>(T) {
    auto* out = static_cast<T*>(d_input.data);
    for_each_vector(shape.width, [&](int64_t i, auto lanes) {
      const Vec x = load(input + i, lanes);
      const Vec dy = load(d_out + i, lanes);
      const Vec s = sigmoid(Function::t(x));
      const Vec f = x * s;
      const Vec d_f = shape.gated ? dy * load(input + shape.width + i, lanes) : dy;
      store(d_f * hn::MulAdd(f * Function::slope(x), splat(1) - s, s), out + i, lanes);
      if (shape.gated) store(dy * f, out + shape.width + i, lanes);
    });
  });
}

void run_activate(const ActivationShape& shape, const float* input, WorkingRow out) {
  if (shape.function == Activation::silu) activate_by<Silu>(shape, input, out);
  if (shape.function == Activation::gelu_tanh) activate_by<Gelu>(shape, input, out);
}

void run_activate_backward(const ActivationShape& shape, const float* input, const float* d_out,
                           WorkingRow d_input) {
  if (shape.function == Activation::silu) activate_backward_by<Silu>(shape, input, d_out, d_input);
  if (shape.function == Activation::gelu_tanh)
    activate_backward_by<Gelu>(shape, input, d_out, d_input);
}

// With s the smoothing, and Z = logsumexp(x):
//   loss = Z - x[target] - s mean(x - x[target]) + z_loss Z^2
//   its gradient = (1 + 2 z_loss Z) softmax(x) - (1 - s) one_hot - s / width
// The policy gradient's is a function of that loss, so its gradient is a multiple of that one.
float run_loss(const ObjectiveSpec& objective, float* logits, int64_t width, const Target& target,
               WorkingRow d_logits) {
  const auto smoothing = static_cast<float>(objective.label_smoothing);
  const auto z_loss = static_cast<float>(objective.z_loss);
  const float target_logit = logits[target.id];
  const auto above_target = [&](int64_t i, auto lanes) {
    return load(logits + i, lanes) - splat(target_logit);
  };
  const float mean_above_target = smoothing > 0 ? mean_of(width, above_target) : 0;
  const auto [largest, sum] = exponentiate(logits, width, 1);
  const float log_sum = largest + std::log(sum);

  const float cross_entropy = (largest - target_logit) + std::log(sum) -
                              smoothing * mean_above_target + z_loss * log_sum * log_sum;
  const auto [loss, slope] = target.rollout == nullptr
                                 ? Surrogate{cross_entropy, 1}
                                 : surrogate(cross_entropy, *target.rollout, target.bounds);

  const float weight = target.weight * slope;
  const float growth = 1 + 2 * z_loss * log_sum;
  const float scale = weight / sum;
  const float spread = weight * smoothing / static_cast<float>(width);
  const float at_target = (growth * logits[target.id] - (1 - smoothing) * sum) * scale - spread;
  fill(d_logits, width, [&](int64_t i, auto lanes) {
    return hn::MulSub(load(logits + i, lanes), splat(growth * scale), splat(spread));
  });
  with_type(d_logits.precision, [&]<typename T>(T) {
    store(splat(at_target), static_cast<T*>(d_logits.data) + target.id, FirstLanes{1});
  });
  return loss;
}

}  // namespace
}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace twinstep::optimized::simd {

HWY_EXPORT(run_add);
void add(const float* a, const float* b, float factor, int64_t size, float* out) {
  HWY_DYNAMIC_DISPATCH(run_add)(a, b, factor, size, out);
}

HWY_EXPORT(run_norm);
void norm(const NormRow& row, float eps, WorkingRow out) {
  HWY_DYNAMIC_DISPATCH(run_norm)(row, eps, out);
}

HWY_EXPORT(run_norm_backward);
void norm_backward(const NormRow& row, const float* d_out, float* d_input, bool accumulate,
                   float* d_gain, float* d_bias) {
  HWY_DYNAMIC_DISPATCH(run_norm_backward)(row, d_out, d_input, accumulate, d_gain, d_bias);
}

HWY_EXPORT(run_rotate);
void rotate(float* heads, int64_t count, int64_t head_dim, int64_t pairs, const float* cos_sin,
            float sign) {
  HWY_DYNAMIC_DISPATCH(run_rotate)(heads, count, head_dim, pairs, cos_sin, sign);
}

HWY_EXPORT(run_activate);
void activate(const ActivationShape& shape, const float* input, WorkingRow out) {
  HWY_DYNAMIC_DISPATCH(run_activate)(shape, input, out);
}

HWY_EXPORT(run_activate_backward);
void activate_backward(const ActivationShape& shape, const float* input, const float* d_out,
                       WorkingRow d_input) {
  HWY_DYNAMIC_DISPATCH(run_activate_backward)(shape, input, d_out, d_input);
}

HWY_EXPORT(run_loss);
float loss(const ObjectiveSpec& objective, float* logits, int64_t width, const Target& target,
           WorkingRow d_logits) {
  return HWY_DYNAMIC_DISPATCH(run_loss)(objective, logits, width, target, d_logits);
}

}  // namespace twinstep::optimized::simd
#endif

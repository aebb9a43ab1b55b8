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

void run_norm(const NormRow& row, float eps, void* out) {
  const auto input = [&](int64_t i, auto lanes) { return load(row.input + i, lanes); };
  const float mean = row.bias != nullptr ? mean_of(row.width, input) : 0;
  const float variance = mean_of(row.width, [&](int64_t i, auto lanes) {
    const Vec centred = input(i, lanes) - splat(mean);
    return centred * centred;
  });
  const float inverse_deviation = 1 / std::sqrt(variance + eps);
  row.statistics[0] = mean;
  row.statistics[1] = inverse_deviation;

  with_type(row.precision, [&]<typename T>(T) {
    const auto* gain = static_cast<const T*>(row.gain);
    const auto* bias = static_cast<const T*>(row.bias);
    for_each_vector(row.width, [&](int64_t i, auto lanes) {
      const Vec z = (input(i, lanes) - splat(mean)) * splat(inverse_deviation);
      const Vec shift = bias != nullptr ? load(bias + i, lanes) : zeros();
      store(hn::MulAdd(z, load(gain + i, lanes), shift), static_cast<T*>(out) + i, lanes);
    });
  });
}

// With z the standardized input and dz = gain * d_out:
//   d_input = (dz - mean(dz) - z * mean(dz * z)) / deviation, without mean(dz) for RMSNorm.
void run_norm_backward(const NormRow& row, const float* d_out, float* d_input, float* d_gain,
                       float* d_bias) {
  const float mean = row.statistics[0];
  const float inverse_deviation = row.statistics[1];
  with_type(row.precision, [&]<typename T>(T) {
    const auto z = [&](int64_t i, auto lanes) {
      return (load(row.input + i, lanes) - splat(mean)) * splat(inverse_deviation);
    };
    const auto dz = [&](int64_t i, auto lanes) {
      return load(d_out + i, lanes) * load(static_cast<const T*>(row.gain) + i, lanes);
    };
    const float shift = d_bias != nullptr ? mean_of(row.width, dz) : 0;
    const float along_z =
        mean_of(row.width, [&](int64_t i, auto lanes) { return dz(i, lanes) * z(i, lanes); });

    for_each_vector(row.width, [&](int64_t i, auto lanes) {
      const Vec across = dz(i, lanes) - splat(shift) - z(i, lanes) * splat(along_z);
      const Vec dy = load(d_out + i, lanes);
      const Vec gain_sum = hn::MulAdd(dy, z(i, lanes), load(d_gain + i, lanes));
      store(hn::MulAdd(across, splat(inverse_deviation), load(d_input + i, lanes)), d_input + i,
            lanes);
      store(gain_sum, d_gain + i, lanes);
      if (d_bias != nullptr) store(load(d_bias + i, lanes) + dy, d_bias + i, lanes);
    });
  });
}

void run_rotate(float* heads, int64_t count, int64_t head_dim, const float* cos_sin, float sign) {
  const int64_t half = head_dim / 2;
  for (float* head = heads; head < heads + count * head_dim; head += head_dim) {
    for_each_vector(half, [&](int64_t i, auto lanes) {
      const Vec cos = load(cos_sin + i, lanes);
      const Vec sin = load(cos_sin + half + i, lanes) * splat(sign);
      const Vec x = load(head + i, lanes);
      const Vec y = load(head + half + i, lanes);
      store(x * cos - y * sin, head + i, lanes);
      store(y * cos + x * sin, head + half + i, lanes);
    });
  }
}

HWY_INLINE Vec sigmoid(Vec x) {
  constexpr float kLargestExponent = 88;  // exp of it still fits fp32
  return splat(1) / (splat(1) + exp(hn::Min(hn::Neg(x), splat(kLargestExponent))));
}

void run_swiglu(const float* gate_up, int64_t width, WorkingRow out) {
  fill(out, width, [&](int64_t i, auto lanes) {
    const Vec gate = load(gate_up + i, lanes);
    return gate * sigmoid(gate) * load(gate_up + width + i, lanes);
  });
}

// silu(x) = x s with s = sigmoid(x), so silu'(x) = s + x s (1 - s).
void run_swiglu_backward(const float* gate_up, const float* d_out, int64_t width,
                         WorkingRow d_gate_up) {
  with_type(d_gate_up.precision, [&]<typename T>(T) {
    auto* out = static_cast<T*>(d_gate_up.data);
    for_each_vector(width, [&](int64_t i, auto lanes) {
      const Vec gate = load(gate_up + i, lanes);
      const Vec dy = load(d_out + i, lanes);
      const Vec s = sigmoid(gate);
      const Vec silu = gate * s;
      store(dy * load(gate_up + width + i, lanes) * hn::MulAdd(silu, splat(1) - s, s), out + i,
            lanes);
      store(dy * silu, out + width + i, lanes);
    });
  });
}

// gelu(x) = x (1 + tanh(t)) / 2 = x sigmoid(2t), with 2t = x (kLinear + kCubic x^2).
constexpr float kLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
constexpr float kCubic = kLinear * 0.044715F;

HWY_INLINE Vec gelu_gate(Vec x) {
  return sigmoid(x * hn::MulAdd(x * x, splat(kCubic), splat(kLinear)));
}

void run_gelu(const float* input, int64_t width, WorkingRow out) {
  fill(out, width, [&](int64_t i, auto lanes) {
    const Vec x = load(input + i, lanes);
    return x * gelu_gate(x);
  });
}

void run_gelu_backward(const float* input, const float* d_out, int64_t width, WorkingRow d_input) {
  fill(d_input, width, [&](int64_t i, auto lanes) {
    const Vec x = load(input + i, lanes);
    const Vec s = gelu_gate(x);
    const Vec slope = hn::MulAdd(x * x, splat(3 * kCubic), splat(kLinear));
    return load(d_out + i, lanes) * hn::MulAdd(x * s * (splat(1) - s), slope, s);
  });
}

// d_logits = weight * (softmax - one_hot) = weight / sum * (exps - sum * one_hot)
float run_cross_entropy(float* logits, int64_t width, int64_t target, float weight,
                        WorkingRow d_logits) {
  const float target_logit = logits[target];
  const auto [largest, sum] = exponentiate(logits, width, 1);
  logits[target] -= sum;
  const float scale = weight / sum;
  fill(d_logits, width,
       [&](int64_t i, auto lanes) { return load(logits + i, lanes) * splat(scale); });
  return (largest - target_logit) + std::log(sum);
}

}  // namespace
}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace twinstep::optimized::simd {

HWY_EXPORT(run_norm);
void norm(const NormRow& row, float eps, void* out) {
  HWY_DYNAMIC_DISPATCH(run_norm)(row, eps, out);
}

HWY_EXPORT(run_norm_backward);
void norm_backward(const NormRow& row, const float* d_out, float* d_input, float* d_gain,
                   float* d_bias) {
  HWY_DYNAMIC_DISPATCH(run_norm_backward)(row, d_out, d_input, d_gain, d_bias);
}

HWY_EXPORT(run_rotate);
void rotate(float* heads, int64_t count, int64_t head_dim, const float* cos_sin, float sign) {
  HWY_DYNAMIC_DISPATCH(run_rotate)(heads, count, head_dim, cos_sin, sign);
}

HWY_EXPORT(run_swiglu);
void swiglu(const float* gate_up, int64_t width, WorkingRow out) {
  HWY_DYNAMIC_DISPATCH(run_swiglu)(gate_up, width, out);
}

HWY_EXPORT(run_swiglu_backward);
void swiglu_backward(const float* gate_up, const float* d_out, int64_t width,
                     WorkingRow d_gate_up) {
  HWY_DYNAMIC_DISPATCH(run_swiglu_backward)(gate_up, d_out, width, d_gate_up);
}

HWY_EXPORT(run_gelu);
void gelu(const float* input, int64_t width, WorkingRow out) {
  HWY_DYNAMIC_DISPATCH(run_gelu)(input, width, out);
}

HWY_EXPORT(run_gelu_backward);
void gelu_backward(const float* input, const float* d_out, int64_t width, WorkingRow d_input) {
  HWY_DYNAMIC_DISPATCH(run_gelu_backward)(input, d_out, width, d_input);
}

HWY_EXPORT(run_cross_entropy);
float cross_entropy(float* logits, int64_t width, int64_t target, float weight,
                    WorkingRow d_logits) {
  return HWY_DYNAMIC_DISPATCH(run_cross_entropy)(logits, width, target, weight, d_logits);
}

}  // namespace twinstep::optimized::simd
#endif

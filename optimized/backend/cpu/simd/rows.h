#pragma once

// The model's operations on one row at a time. `Kernels` has their contracts.

#include "harness/spec/layer_spec.h"
#include "harness/spec/objective_spec.h"
#include "harness/spec/precision.h"
#include "optimized/backend/surrogate.h"

#include <cstdint>

namespace twinstep::optimized::simd {

/// A row in the working precision.
struct WorkingRow {
  void* data;
  Precision precision;
};

/// out = a + factor * b. `out` may be either.
void add(const float* a, const float* b, float factor, int64_t size, float* out);

/// A null `bias` means RMSNorm.
struct NormRow {
  const float* input;
  float* statistics;
  const float* gain;
  const float* bias;
  int64_t width;
};

void norm(const NormRow& row, float eps, WorkingRow out);
void norm_backward(const NormRow& row, const float* d_out, float* d_input, bool accumulate,
                   float* d_gain, float* d_bias);

/// `sign` is 1 forward and -1 backward.
void rotate(float* heads, int64_t count, int64_t head_dim, int64_t pairs, const float* cos_sin,
            float sign);

struct ActivationShape {
  Activation function;
  int64_t width;  // of the output
  bool gated;     // the input is twice as wide: the gate, then up
};

void activate(const ActivationShape& shape, const float* input, WorkingRow out);
void activate_backward(const ActivationShape& shape, const float* input, const float* d_out,
                       WorkingRow d_input);

struct Target {
  int64_t id;
  float weight;
  const Rollout* rollout;  // or null, for cross-entropy
  RatioBounds bounds;
};

float loss(const ObjectiveSpec& objective, float* logits, int64_t width, const Target& target,
           WorkingRow d_logits);

}  // namespace twinstep::optimized::simd

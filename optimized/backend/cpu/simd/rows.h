#pragma once

// The model's operations on one row at a time. `Kernels` has their contracts.

#include "harness/spec/precision.h"

#include <cstdint>

namespace twinstep::optimized::simd {

/// A row in the working precision.
struct WorkingRow {
  void* data;
  Precision precision;
};

/// `gain` and `bias` are in the working precision; a null `bias` means RMSNorm.
struct NormRow {
  const float* input;
  float* statistics;
  const void* gain;
  const void* bias;
  Precision precision;
  int64_t width;
};

void norm(const NormRow& row, float eps, void* out);
void norm_backward(const NormRow& row, const float* d_out, float* d_input, float* d_gain,
                   float* d_bias);

/// `sign` is 1 forward and -1 backward.
void rotate(float* heads, int64_t count, int64_t head_dim, const float* cos_sin, float sign);

void swiglu(const float* gate_up, int64_t width, WorkingRow out);
void swiglu_backward(const float* gate_up, const float* d_out, int64_t width, WorkingRow d_gate_up);
void gelu(const float* input, int64_t width, WorkingRow out);
void gelu_backward(const float* input, const float* d_out, int64_t width, WorkingRow d_input);

/// Returns the loss.
float cross_entropy(float* logits, int64_t width, int64_t target, float weight,
                    WorkingRow d_logits);

}  // namespace twinstep::optimized::simd

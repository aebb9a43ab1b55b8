#pragma once

#include "harness/io/enum_names.h"

#include <torch/headeronly/core/ScalarType.h>

#include <cstdint>

namespace twinstep {

/// The working precision: that of the weights and activations that enter matrix products.
enum class Precision : uint8_t { fp32, bf16, fp16 };
constexpr auto names_of(Precision) { return names("fp32", "bf16", "fp16"); }

constexpr c10::ScalarType dtype_of(Precision precision) {
  if (precision == Precision::bf16) return c10::ScalarType::BFloat16;
  return precision == Precision::fp16 ? c10::ScalarType::Half : c10::ScalarType::Float;
}

constexpr Precision precision_of(c10::ScalarType dtype) {
  if (dtype == c10::ScalarType::BFloat16) return Precision::bf16;
  return dtype == c10::ScalarType::Half ? Precision::fp16 : Precision::fp32;
}

constexpr int64_t bytes_per_element(Precision precision) {
  return precision == Precision::fp32 ? 4 : 2;
}

}  // namespace twinstep

#pragma once

// What taps have measured, as a trace and a rank's reply hold it (docs/reference/traces.md).

#include "harness/io/settings.h"
#include "harness/spec/module_evidence.h"

namespace twinstep {

/// The start of the names of the tensors that go with the list `modules`.
inline constexpr const char* kTokensPrefix = "tokens/";

/// The lists `modules` and `weights` of a table. Throw InputError.
std::vector<ModuleMeasure> read_modules(Settings& table, const TensorMap& tensors);
std::vector<Law> read_laws(Settings& table);
std::vector<LossWeight> read_weights(Settings& table);

/// Adds the measures' tokens to `tensors`.
Json modules_json(const std::vector<ModuleMeasure>& measures, TensorMap& tensors);
Json weights_json(const std::vector<LossWeight>& weights);

}  // namespace twinstep

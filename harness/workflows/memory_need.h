#pragma once

// Refusing work that cannot fit, before the kernel kills it.

#include "harness/spec/document.h"
#include "harness/spec/model_spec.h"

namespace twinstep {

/// The values that the reference holds at once for the longest of these documents.
double reference_activations(const ModelSpec& model, const std::vector<Document>& documents);

/// Throws RunError, with the estimate, if `what` cannot fit this machine.
void require_memory(double bytes, const std::string& what, const std::string& remedy);

}  // namespace twinstep

#pragma once

// The comparisons that leave no room for rounding.

#include "harness/spec/comparison.h"
#include "harness/spec/model_spec.h"
#include "harness/spec/step_record.h"

namespace twinstep {

/// A failure for the first parameter that `found` lacks, has in another shape, or has with a value
/// that is not finite. Nothing if all are there.
std::optional<Comparison> find_unusable(Stage stage, const std::string& quantity,
                                        const std::vector<Parameter>& parameters,
                                        const TensorMap& found);

/// The tensor of `found` that is furthest from its twin in `expected`.
Comparison compare_exactly(Stage stage, const std::string& quantity, const TensorMap& found,
                           const TensorMap& expected);

Comparison compare_counts(Stage stage, const std::string& quantity, FlopCount found,
                          FlopCount expected);

/// The same documents, each as often, in any order. The error is the number without a twin.
Comparison compare_documents(std::vector<Document> found, std::vector<Document> expected);

/// Gives each expected document the `clipped` of its twin among those that were found.
void copy_clipped(const std::vector<Document>& found, std::vector<Document>& expected);

}  // namespace twinstep

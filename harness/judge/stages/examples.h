#pragma once

#include "harness/spec/base_step.h"
#include "harness/spec/comparison.h"
#include "harness/spec/precision.h"

namespace twinstep {

struct ExampleComparison {
  Comparison comparison;  // of the stage `data`: the examples without a twin
  int64_t twins = 0;
  /// False if the two give their models different kinds of input, or none that was seen.
  bool comparable = false;
};

/// One run's examples of a step, and what it is called in a hint.
struct NamedExamples {
  const char* name;
  const std::vector<Example>& examples;
};

/// The same examples, each as often, in any order and on any rank. A document may be followed by
/// padding or by its last target, and a row of numbers may be rounded to `precision`.
ExampleComparison compare_examples(const NamedExamples& found, const NamedExamples& expected,
                                   Precision precision);

}  // namespace twinstep

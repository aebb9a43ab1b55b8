#include "optimized/accumulation/step_sums.h"

#include <algorithm>

namespace twinstep::optimized {
namespace {

constexpr std::array kCounts{&StepSums::denominator, &StepSums::documents, &StepSums::tokens,
                             &StepSums::targets};

}  // namespace

void StepSums::count(const MicroBatch& batch, const Flops& cost) {
  denominator += batch.denominator;
  documents += std::ssize(batch.lengths);
  for (const int64_t length : batch.lengths) tokens += length;
  targets += std::ssize(batch.target_rows);
  flops += cost;
}

StepSums StepSums::over_ranks(Group& group) const {
  std::vector<double> values{loss};
  for (const auto count : kCounts) values.push_back(static_cast<double>(this->*count));
  for (const auto& [name, count] : kFlopConventions) {
    std::ranges::copy((flops.*count).digits(), std::back_inserter(values));
  }
  values = group.sum(std::move(values));

  auto value = values.begin();
  StepSums total{.loss = *value++};
  for (const auto count : kCounts) total.*count = static_cast<int64_t>(*value++);
  for (const auto& [name, count] : kFlopConventions) {
    FlopCount::Digits digits;
    for (double& digit : digits) digit = *value++;
    total.flops.*count = FlopCount::from_digits(digits);
  }
  return total;
}

}  // namespace twinstep::optimized

#include "harness/timing/rounds.h"

#include <cmath>
#include <stdexcept>

namespace twinstep {

StepTime total_of(std::span<const StepTime> times) {
  StepTime total;
  for (const StepTime& time : times) {
    total.seconds += time.seconds;
    total.flops += time.flops;
    total.tokens += time.tokens;
    total.executed += time.executed;
  }
  return total;
}

// A randomized block design: log(seconds / flops) = the trainer's term + the round's + noise.
// Whatever slows a whole round, be it longer documents or a busy machine, is in the round's term.
Speedup relative_speed(const Rounds& times, size_t a, size_t b) {
  if (times.size() < 2 || times[0].size() < 2) {
    throw std::invalid_argument("relative_speed: needs two trainers and two rounds");
  }
  const auto trainers = static_cast<double>(times.size());
  const auto rounds = static_cast<double>(times[0].size());
  const auto for_each_cost = [&](const auto& visit) {
    for (size_t i = 0; i < times.size(); ++i) {
      for (size_t j = 0; j < times[0].size(); ++j) {
        visit(i, j, std::log(times[i].at(j).seconds / times[i][j].flops));
      }
    }
  };
  std::vector<double> of_trainer(times.size());
  std::vector<double> of_round(times[0].size());
  double mean = 0;
  for_each_cost([&](size_t i, size_t j, double cost) {
    of_trainer[i] += cost / rounds;
    of_round[j] += cost / trainers;
    mean += cost / (rounds * trainers);
  });
  double squares = 0;
  for_each_cost([&](size_t i, size_t j, double cost) {
    squares += std::pow(cost - of_trainer[i] - of_round[j] + mean, 2);
  });

  const double freedom = (trainers - 1) * (rounds - 1);
  const double margin =
      a == b ? 0 : student_t_975(std::llround(freedom)) * std::sqrt(2 * squares / freedom / rounds);
  const auto rate = [&](size_t i) {
    const StepTime total = total_of(times.at(i));
    return total.flops / total.seconds;
  };
  const double ratio = rate(a) / rate(b);
  return {.value = ratio, .low = ratio * std::exp(-margin), .high = ratio * std::exp(margin)};
}

}  // namespace twinstep

#include "harness/result/flops_result.h"

#include "harness/result/terminal.h"

#include <fmt/format.h>

namespace twinstep {

Json flops_json(const FlopsResult& result) {
  Json json{{"format", "twinstep-flops/1"},
            {"architecture", result.architecture},
            {"trainable", result.trainable},
            {"parameters", result.parameters},
            {"active_parameters", result.active_parameters},
            {"documents", result.step.documents},
            {"tokens", result.step.tokens},
            {"targets", result.step.targets},
            {"notices", result.notices}};
  if (result.step.shared_tokens > 0) {
    json["shared"] = {{"tokens", result.step.shared_tokens},
                      {"flops", result.step.shared_flops.decimal()}};
  }
  if (result.length_limit) json["length_limit"] = *result.length_limit;
  for (const ConventionCount& count : result.conventions) {
    json["flops"][count.name] = count.flops.decimal();
    if (count.flops_per_second) {
      json["flops_per_second_per_device"][count.name] = *count.flops_per_second;
    }
    if (count.utilisation) json["utilisation"][count.name] = *count.utilisation;
  }
  return json;
}

std::string format_flops(const FlopsResult& result) {
  Table sizes{{"parameters", with_commas(result.parameters)},
              {"documents", with_commas(result.step.documents)},
              {"tokens", with_commas(result.step.tokens)},
              {"targets", with_commas(result.step.targets)}};
  if (result.active_parameters != result.parameters) {
    sizes.insert(sizes.begin() + 1, {"active parameters", with_commas(result.active_parameters)});
  }
  if (const StepCost& step = result.step; step.shared_tokens > 0) {
    sizes.push_back(
        {"shared tokens", with_commas(step.shared_tokens),
         fmt::format("computing them once saves {:.1f}% of `needed`",
                     100 * step.shared_flops.approximate() / step.flops.needed.approximate())});
  }
  Table rows{{"convention", "FLOPs a step"}};
  if (result.conventions.at(0).flops_per_second) rows[0].emplace_back("a device");
  if (result.conventions.at(0).utilisation) rows[0].emplace_back("utilisation");
  for (const ConventionCount& count : result.conventions) {
    rows.push_back({count.name, with_commas(count.flops.decimal())});
    if (count.flops_per_second) rows.back().push_back(in_units(*count.flops_per_second, "FLOP/s"));
    if (count.utilisation) rows.back().push_back(fmt::format("{:.1f}%", 100 * *count.utilisation));
  }
  return format_table(sizes, {1}) + "\n" + format_table(rows, {1, 2, 3}) +
         format_notices(result.notices);
}

}  // namespace twinstep

#include "harness/input/trace/module_json.h"

#include "harness/input/trace/trace.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

constexpr std::array<std::pair<const char*, double ModuleMeasure::*>, 9> kMeasureNumbers{
    {{"error", &ModuleMeasure::error},
     {"noise", &ModuleMeasure::noise},
     {"size", &ModuleMeasure::size},
     {"roundoff", &ModuleMeasure::roundoff},
     {"scale_error", &ModuleMeasure::scale_error},
     {"scale_noise", &ModuleMeasure::scale_noise},
     {"free_error", &ModuleMeasure::free_error},
     {"free_noise", &ModuleMeasure::free_noise},
     {"free_size", &ModuleMeasure::free_size}}};

}  // namespace

std::vector<ModuleMeasure> read_modules(Settings& table, const TensorMap& tensors) {
  std::vector<ModuleMeasure> measures;
  Settings list = table.array("modules");
  for (size_t i = 1; i <= list.json().size(); ++i) {
    Settings each = list.table(std::to_string(i));
    ModuleMeasure& measure = measures.emplace_back(
        ModuleMeasure{.module = each.text("module"),
                      .direction = each.choice<Direction>("direction").value_or(Direction::forward),
                      .method = each.choice<Method>("method").value_or(Method::plain_code),
                      .quantity = each.text("quantity").value_or(""),
                      .tensor = each.text("tensor").value_or(""),
                      .rank = each.integer("rank", 0, INT64_MAX),
                      .site = each.text("site").value_or(""),
                      .decides = each.boolean("decides").value_or(true)});
    for (const auto& [key, field] : kMeasureNumbers)
      measure.*field = reported_number(each, key).value_or(0);
    const auto tokens = tensors.find(fmt::format("{}{}", kTokensPrefix, i));
    if (tokens == tensors.end()) continue;
    if (tokens->second.dim() != 2 || tokens->second.size(0) != kTokenRows)
      list.fail(std::to_string(i),
                fmt::format("has {}, which must have {} rows", tokens->first, kTokenRows));
    measure.tokens = tokens->second.to(at::kDouble);
  }
  return measures;
}

std::vector<Law> read_laws(Settings& table) {
  std::vector<Law> laws;
  Settings list = table.array("laws");
  for (size_t i = 1; i <= list.json().size(); ++i) {
    Settings each = list.table(std::to_string(i));
    const std::optional<Cause> cause = each.choice<Cause>("cause");
    if (!cause) each.expect("cause", "the code of a cause");
    Law& law = laws.emplace_back(Law{.cause = cause.value_or(Cause{}),
                                     .stage = each.choice<Stage>("stage").value_or(Stage::loss),
                                     .tensor = each.text("tensor").value_or(""),
                                     .quantity = each.text("quantity").value_or(""),
                                     .hint = each.text("hint").value_or(""),
                                     .site = each.text("site").value_or(""),
                                     .error = reported_number(each, "error").value_or(0),
                                     .noise = each.number("noise", kNotNegative).value_or(0),
                                     .size = each.number("size", kNotNegative).value_or(0)});
    if (const auto module = each.text("module"))
      law.module = {*module, each.choice<Direction>("direction").value_or(Direction::forward)};
  }
  return laws;
}

std::vector<LossWeight> read_weights(Settings& table) {
  std::vector<LossWeight> weights;
  Settings list = table.array("weights");
  for (size_t i = 1; i <= list.json().size(); ++i) {
    Settings each = list.table(std::to_string(i));
    weights.push_back({.weight = reported_number(each, "weight").value_or(0),
                       .count = each.integer("count", 0, INT64_MAX).value_or(0),
                       .doubt = each.number("doubt", kNotNegative).value_or(0),
                       .bias = each.number("bias", kNotNegative).value_or(0)});
  }
  return weights;
}

Json modules_json(const std::vector<ModuleMeasure>& measures, TensorMap& tensors) {
  Json list = Json::array();
  for (const ModuleMeasure& each : measures) {
    Json entry{{"module", each.module ? Json(*each.module) : Json()},
               {"direction", name_of(each.direction)},
               {"method", name_of(each.method)},
               {"quantity", each.quantity},
               {"tensor", each.tensor}};
    for (const auto& [key, field] : kMeasureNumbers) entry[key] = number_to_json(each.*field);
    list.push_back(std::move(entry));
    if (each.tokens.defined())
      tensors[fmt::format("{}{}", kTokensPrefix, list.size())] = each.tokens;
  }
  return list;
}

Json weights_json(const std::vector<LossWeight>& weights) {
  Json list = Json::array();
  for (const auto& [weight, count, doubt, bias] : weights)
    list.push_back({{"weight", number_to_json(weight)},
                    {"count", count},
                    {"doubt", std::fmin(doubt, 1)},
                    {"bias", bias}});
  return list;
}

}  // namespace twinstep

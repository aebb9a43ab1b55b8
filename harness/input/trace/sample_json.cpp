#include "harness/input/trace/sample_json.h"

#include "harness/input/trace/trace.h"

#include <fmt/format.h>

namespace twinstep {

std::optional<Sample> read_sample(Settings& observed, const std::vector<Parameter>& trained,
                                  TensorMap& tensors) {
  Settings table = observed.table("sample");
  if (table.json().empty()) return std::nullopt;
  Sample sample{.loss = reported_number(table, "loss"),
                .tokens = table.integer("tokens", 0, INT64_MAX).value_or(0),
                .rows = table.integer("rows", 0, INT64_MAX).value_or(0),
                .document = table.integer("document", 0, INT64_MAX).value_or(0)};
  Settings norms = table.array("norms");
  for (size_t i = 1; i <= norms.json().size(); ++i) {
    Settings each = norms.table(std::to_string(i));
    sample.norms.push_back(
        {reported_number(each, "exact").value_or(0), reported_number(each, "in_fp32").value_or(0)});
  }
  if (sample.norms.empty()) table.expect("norms", "an array of the gradient's norms");

  Settings by_name = table.table("tensors");
  for (const Parameter& parameter : trained) {
    const std::string& name = parameter.name;
    Settings each = by_name.table(name);
    const auto elements = each.integer("elements", 1, INT64_MAX);
    const auto noise = reported_number(each, "noise");
    if (!elements || !noise) by_name.expect(name, "a table of `elements` and `noise`");
    sample.elements[name] = elements.value_or(1);
    sample.noise[name] = noise.value_or(0);
    for (const auto& [kind, sketches] : {std::pair{"sketch", &sample.gradient},
                                         {"raw_sketch", &sample.raw_gradient},
                                         {"sum", &sample.sum}}) {
      const auto found = tensors.extract(fmt::format("{}/{}", kind, name));
      if (found) (*sketches)[name] = found.mapped().to(at::kDouble).flatten();
      if (!found || sketches->at(name).numel() != sample.gradient.at(name).numel())
        by_name.fail(name,
                     fmt::format("needs the tensor {}/{}, as long as its others", kind, name));
    }
  }
  return sample;
}

}  // namespace twinstep

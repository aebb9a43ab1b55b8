#include "harness/result/ci_formats.h"
#include "harness/result/verdict_text.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

std::string escaped(const std::string& text) {
  std::string xml;
  for (const char c : printable(text)) {
    const bool special = std::string_view("&<>\"'\n").find(c) != std::string_view::npos;
    xml += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return xml;
}

std::string test_case(const ScenarioResult& result, const std::string& suite) {
  const std::map<std::string, const char*> elements{
      {"fail", "failure"}, {"error", "error"}, {"incomplete", "error"}, {"skipped", "skipped"}};
  const std::string details = escaped(format_details(result));
  std::string body;
  if (const auto element = elements.find(result.verdict()); element != elements.end()) {
    body = fmt::format(R"(<{0} message="{1}">{2}</{0}>)", element->second,
                       escaped(format_cause(result)), details);
  } else if (!details.empty()) {
    body = fmt::format("<system-out>{}</system-out>", details);
  }
  return fmt::format("    <testcase classname=\"{}\" name=\"{}\">{}</testcase>\n", escaped(suite),
                     escaped(result.name), body);
}

}  // namespace

std::string junit_xml(const std::vector<ScenarioResult>& results, const std::string& suite) {
  std::map<std::string, int> counts;
  std::string cases;
  for (const ScenarioResult& result : results) {
    ++counts[result.verdict()];
    cases += test_case(result, suite);
  }
  return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites {0}>
  <testsuite name="{1}" {0} skipped="{2}">
{3}  </testsuite>
</testsuites>
)",
                     fmt::format(R"(tests="{}" failures="{}" errors="{}")", results.size(),
                                 counts["fail"], counts["error"] + counts["incomplete"]),
                     escaped(suite), counts["skipped"], cases);
}

}  // namespace twinstep

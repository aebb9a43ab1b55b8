#include "harness/input/scenario/toml_settings.h"

#include "harness/io/errors.h"

#include <toml++/toml.h>

#include <algorithm>
#include <sstream>

namespace twinstep {
namespace {

constexpr int64_t kMaxDots = 256;

/// Converts `node`, and calls visit(dotted key, node) for it and every value in it.
Json to_json(const toml::node& node, const std::string& dotted,
             const std::function<void(const std::string&, const toml::node&)>& visit) {
  visit(dotted, node);
  const std::string prefix = dotted.empty() ? "" : dotted + ".";
  if (const toml::table* table = node.as_table()) {
    Json json = Json::object();
    for (const auto& [key, value] : *table) {
      const std::string name(key.str());
      json[name] = to_json(value, prefix + name, visit);
    }
    return json;
  }
  if (const toml::array* array = node.as_array()) {
    Json json = Json::array();
    for (const toml::node& value : *array) {
      json.push_back(to_json(value, prefix + std::to_string(json.size() + 1), visit));
    }
    return json;
  }
  if (const auto* value = node.as_boolean()) return value->get();
  if (const auto* value = node.as_integer()) return value->get();
  if (const auto* value = node.as_floating_point()) return value->get();
  if (const auto* value = node.as_string()) return value->get();
  std::ostringstream date;
  date << toml::node_view(node);
  return date.str();
}

Json parse_override_value(const std::string& text) {
  try {
    const toml::table parsed = toml::parse("value = " + text);
    return to_json(*parsed.get("value"), "", [](const std::string&, const toml::node&) {});
  } catch (const toml::parse_error&) {
    return text;
  }
}

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  return first == std::string::npos ? ""
                                    : text.substr(first, text.find_last_not_of(' ') - first + 1);
}

// JSON's numbers, strings and arrays of them are TOML's too. toml++'s own writer would sort the
// keys, and print 0.1 with 17 digits.
std::string scalar_lines(const Json& table) {
  std::string text;
  for (const auto& [key, value] : table.items()) {
    if (value.is_object() || (value.is_array() && !value.empty() && value[0].is_object())) continue;
    text += fmt::format("{} = {}\n", key, to_text(value));
  }
  return text;
}

std::string tables_of(const Json& table, const std::string& prefix) {
  std::string text;
  for (const auto& [key, value] : table.items()) {
    const std::string name = prefix + key;
    if (value.is_object() && !value.empty()) {
      text += fmt::format("\n[{}]\n{}{}", name, scalar_lines(value), tables_of(value, name + "."));
    }
    for (const Json& each : value.is_array() ? value : Json::array()) {
      if (each.is_object()) text += fmt::format("\n[[{}]]\n{}", name, scalar_lines(each));
    }
  }
  return text;
}

}  // namespace

std::string to_toml(const Json& table) { return scalar_lines(table) + tables_of(table, ""); }

std::string apply_override(Json& root, const std::string& assignment) {
  const size_t equals = assignment.find('=');
  std::string dotted = trimmed(assignment.substr(0, equals));
  if (equals == std::string::npos || dotted.empty() || std::ranges::count(dotted, '.') > kMaxDots) {
    throw InputError("--set {}: write it as KEY=VALUE, such as zero.ranks=2", assignment);
  }
  Json* value = &root;
  std::istringstream parts(dotted);
  for (std::string part; std::getline(parts, part, '.');) {
    if (!value->is_object() && !value->is_null()) {
      throw InputError("--set {}: {} is inside a value that is not a table; set that value whole",
                       assignment, part);
    }
    value = &(*value)[part];
  }
  *value = parse_override_value(trimmed(assignment.substr(equals + 1)));
  return dotted;
}

Settings read_toml(const Path& path, const std::vector<std::string>& overrides,
                   const std::function<void(Json&)>& amend) {
  const std::string file = path.string();
  Settings::Origins origins;
  Json root;
  try {
    root = to_json(toml::parse(read_text(path)), "",
                   [&](const std::string& dotted, const toml::node& node) {
                     origins[dotted] = fmt::format("{}:{}", file, node.source().begin.line);
                   });
  } catch (const toml::parse_error& error) {
    throw InputError("{}:{}: not valid TOML ({}); correct that line", file,
                     error.source().begin.line, error.description());
  }
  if (amend) amend(root);
  for (const std::string& assignment : overrides) {
    const std::string dotted = apply_override(root, assignment);
    std::erase_if(origins,
                  [&](const auto& origin) { return origin.first.starts_with(dotted + "."); });
    origins[dotted] = file + " with --set";
  }
  return {std::move(root), file, std::move(origins)};
}

}  // namespace twinstep

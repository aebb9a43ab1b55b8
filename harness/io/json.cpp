#include "harness/io/json.h"

#include "harness/io/errors.h"

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

// Copying and printing a value recurse, so depth is limited while parsing.
constexpr int kMaxNesting = 64;
constexpr size_t kMaxReasonLength = 200;

// "[json.exception.parse_error.101] parse error at line 1, column 2: ..." without its tag.
std::string reason_of(const Json::exception& error, bool single_line) {
  std::string reason = error.what();
  reason.erase(0, reason.find("] ") + 2);
  const std::string_view first_line = "line 1, ";
  if (const size_t at = reason.find(first_line); single_line && at != std::string::npos) {
    reason.erase(at, first_line.size());
  }
  return reason.substr(0, std::min(reason.find("; last read"), kMaxReasonLength));
}

// NaN and the infinities become null, or else strings.
std::string without_non_finite(std::string_view text, bool to_null) {
  std::string result;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = text.substr(i);
    if (in_string && rest.starts_with('\\')) {
      result += rest.substr(0, 2);
      ++i;
      continue;
    }
    in_string = in_string != rest.starts_with('"');
    const std::array<std::string_view, 3> words{"NaN", "Infinity", "-Infinity"};
    const auto* word =
        std::ranges::find_if(words, [&](auto each) { return rest.starts_with(each); });
    if (in_string || word == words.end()) {
      result += text[i];
    } else {
      result += to_null ? "null" : fmt::format("\"{}\"", *word);
      i += word->size() - 1;
    }
  }
  return result;
}

Json parse_filtered(std::string_view text, const std::string& where, const FieldFilter& keep) {
  const auto filter = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > kMaxNesting) {
      throw InputError("{}: nested deeper than {} levels; flatten it", where, kMaxNesting);
    }
    const bool is_field = depth == 1 && event == Json::parse_event_t::key;
    return !is_field || !keep || keep(parsed.get_ref<const std::string&>());
  };
  try {
    return Json::parse(text, filter);
  } catch (const Json::exception& error) {
    throw InputError("{}: not valid JSON ({}); correct it or write it again", where,
                     reason_of(error, text.find('\n') == std::string_view::npos));
  }
}

}  // namespace

Json parse_json(std::string_view text, const std::string& where) {
  return parse_filtered(text, where, nullptr);
}

Json parse_python_json(const std::string& text, const std::string& where) {
  return parse_json(without_non_finite(text, /*to_null=*/false), where);
}

Json parse_json_fields(std::string_view text, const std::string& where, const FieldFilter& keep) {
  if (text.find("NaN") == std::string_view::npos && text.find("Infinity") == std::string_view::npos)
    return parse_filtered(text, where, keep);
  return parse_filtered(without_non_finite(text, /*to_null=*/true), where, keep);
}

Json number_to_json(double number) {
  if (std::isnan(number)) return "nan";
  if (std::isinf(number)) return number > 0 ? "inf" : "-inf";
  return number;
}

double number_from_json(const Json& json) {
  return json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string abbreviated(const Json& value) {
  constexpr size_t kLongest = 72;
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  const std::string text =
      value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : fmt::format("{:.{}}...", text, kLongest);
}

}  // namespace twinstep

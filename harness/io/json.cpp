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

std::string with_non_finite_quoted(const std::string& text) {
  std::string result;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = std::string_view(text).substr(i);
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
      result += fmt::format("\"{}\"", *word);
      i += word->size() - 1;
    }
  }
  return result;
}

}  // namespace

Json parse_json(std::string_view text, const std::string& where) {
  const auto limit_nesting = [&](int depth, Json::parse_event_t, const Json&) {
    if (depth > kMaxNesting) {
      throw InputError("{}: nested deeper than {} levels; flatten it", where, kMaxNesting);
    }
    return true;
  };
  try {
    return Json::parse(text, limit_nesting);
  } catch (const Json::exception& error) {
    throw InputError("{}: not valid JSON ({}); correct it or write it again", where,
                     reason_of(error, text.find('\n') == std::string_view::npos));
  }
}

Json parse_python_json(const std::string& text, const std::string& where) {
  return parse_json(with_non_finite_quoted(text), where);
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

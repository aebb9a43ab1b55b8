#pragma once

#include <nlohmann/json.hpp>

namespace twinstep {

using Json = nlohmann::ordered_json;

/// Parses a user's text. `where` (a file, or file:line) begins the message of the InputError.
Json parse_json(std::string_view text, const std::string& where);

/// Python writes a loss that has blown up as NaN or Infinity, which JSON lacks. That is evidence,
/// not bad input, so those words become strings that `number_from_json` reads.
Json parse_python_json(const std::string& text, const std::string& where);

/// Parses an object without the fields that `keep` turns down, which cost no memory. NaN and
/// Infinity become null.
using FieldFilter = std::function<bool(const std::string& name)>;
Json parse_json_fields(std::string_view text, const std::string& where, const FieldFilter& keep);

/// JSON has no NaN or infinity: they are written as the strings "nan", "inf" and "-inf".
Json number_to_json(double number);
double number_from_json(const Json& json);

/// The text of `json`. Bytes that are not UTF-8, as in some file names, are replaced.
std::string to_text(const Json& json, int indent = -1);

/// A value for a message, cut short if it is long.
std::string abbreviated(const Json& value);

}  // namespace twinstep

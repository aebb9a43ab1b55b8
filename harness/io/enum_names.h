#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace twinstep {

/// An enum gets its spellings from an overload `names_of(Enum)` that lists them in order.
template <typename... Names>
constexpr std::array<std::string_view, sizeof...(Names)> names(Names... spellings) {
  return {spellings...};
}

template <typename Enum>
std::string name_of(Enum value) {
  return std::string(names_of(value).at(static_cast<std::size_t>(value)));
}

}  // namespace twinstep

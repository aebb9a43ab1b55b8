#pragma once

#include "harness/io/json.h"

#include <optional>

namespace twinstep {

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace twinstep

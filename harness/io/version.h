#pragma once

namespace twinstep {

/// From the file VERSION.
const char* version();

}  // namespace twinstep

#pragma once

// The messages of harness/python/twinstep/watching/.

#include "harness/io/json.h"
#include "harness/spec/watching.h"

namespace twinstep {

StepReading reading_from(const Json& message);
Repetition repetition_from(const Json& message);

}  // namespace twinstep

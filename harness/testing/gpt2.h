#pragma once

#include "harness/spec/families/model_config.h"

namespace twinstep::testing {

inline ModelSpec gpt2_124m() { return model_from({{"model_type", "gpt2"}}); }

}  // namespace twinstep::testing

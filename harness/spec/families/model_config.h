#pragma once

// Hugging Face's config.json, for the GPT-2 and Llama families.

#include "harness/spec/model_spec.h"
#include "harness/io/settings.h"

namespace twinstep {

enum class ConfigUse : uint8_t {
  train,  // every value must be implemented
  count,  // values that change no shape, such as rope scaling, are let through
};

/// Keys that are left out have transformers' defaults. A value that is not implemented is refused
/// by name. Dropout is turned off, with a line in `notices`.
ModelSpec read_model_config(Settings& config, ConfigUse use, std::vector<std::string>& notices);

/// A config.json from which transformers builds the same model.
Json model_config_json(const ModelSpec& model);

}  // namespace twinstep

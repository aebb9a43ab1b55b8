#pragma once

// Hugging Face's config.json, for any family.

#include "harness/spec/families/config.h"
#include "harness/spec/model_spec.h"

namespace twinstep {

/// Keys that are left out have transformers' defaults. A value that is not implemented is refused
/// by name. Dropout is turned off, with a line in `notices`.
ModelSpec read_model_config(Settings& settings, ConfigUse use, std::vector<std::string>& notices);

/// Whether its `model_type` is one that a file of this folder reads.
bool is_own_family(Settings& settings);

/// For a config in the source, which needs no notices.
ModelSpec model_from(const Json& config);

/// A config.json from which transformers builds the same model.
inline Json model_config_json(const ModelSpec& model) { return Json::parse(model.config); }

}  // namespace twinstep

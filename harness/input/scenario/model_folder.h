#pragma once

#include "harness/io/files.h"
#include "harness/spec/model_spec.h"
#include "harness/io/tensor_map.h"

namespace twinstep {

/// Writes config.json and model.safetensors, as transformers and `model.path` load them.
void write_model_folder(const Path& folder, const ModelSpec& model, const TensorMap& weights);

/// So that a trained model is read with the tokens it was trained on. It overwrites nothing.
void copy_tokenizer(const Path& from, const Path& to);

}  // namespace twinstep

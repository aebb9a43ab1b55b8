#pragma once

#include "harness/input/data/data_spec.h"
#include "harness/io/files.h"
#include "harness/io/tensor_map.h"
#include "harness/spec/families/config.h"
#include "harness/spec/model_spec.h"

namespace twinstep {

/// The folder of a model from the Hugging Face hub. To count it, only its config is fetched.
/// `where` begins the message of an error.
Path download_model(const std::string& name, const std::string& revision, ConfigUse use,
                    const std::string& where);

/// The config.json that a user means by a file, a model's folder or a name on the hub.
Path find_config(const Path& model);
/// The folder that a user means by a path from `folder`, or else by a name on the hub.
Path find_tokenizer(const Path& name, const Path& folder);
DataSpec with_tokenizer_found(DataSpec data);
/// Throws unless it names its `model_type`.
Settings read_config_file(const Path& file);

/// Writes config.json and model.safetensors, as transformers and `model.path` load them.
void write_model_folder(const Path& folder, const ModelSpec& model, const TensorMap& weights);

/// So that a trained model is read with the tokens it was trained on. It overwrites nothing.
void copy_tokenizer(const DataSpec& data, const Path& to);

}  // namespace twinstep

#include "harness/input/scenario/model_folder.h"

#include "harness/io/process/python.h"
#include "harness/io/safetensors.h"
#include "harness/spec/families/model_config.h"

namespace twinstep {

Path download_model(const std::string& name, const std::string& revision, ConfigUse use,
                    const std::string& where) {
  const Json request{
      {"download", name}, {"revision", revision}, {"config_only", use == ConfigUse::count}};
  return ModelHelper().ask(request, where).at("folder").get<std::string>();
}

Path find_config(const Path& model) {
  std::error_code error;
  if (std::filesystem::is_directory(model, error)) return model / "config.json";
  // A name on the hub is NAME or OWNER/NAME. A mistyped path should not be sent there.
  const std::string name = model.string();
  const bool is_path = std::filesystem::exists(model, error) ||
                       !glob_matches("[A-Za-z0-9]*", name) || model.extension() == ".json" ||
                       std::ranges::count(name, '/') > 1 ||
                       std::filesystem::exists(model.parent_path(), error);
  if (is_path) return model;
  try {
    return download_model(name, "main", ConfigUse::count, "as a name on the hub") / "config.json";
  } catch (const std::runtime_error& failure) {
    throw InputError("{}: there is no such file or folder; {}", name, failure.what());
  }
}

Settings read_config_file(const Path& file) {
  Settings config(parse_json(read_text(file), file.string()), file.string());
  if (config.raw("model_type").is_null())
    config.expect("model_type", "the family's name, such as \"llama\"");
  return config;
}

void write_model_folder(const Path& folder, const ModelSpec& model, const TensorMap& weights) {
  Json config = model_config_json(model);
  config["architectures"] = {model.architecture};
  config["torch_dtype"] = "float32";
  // Left out, they would default to the ids of another vocabulary.
  config["bos_token_id"] = config["eos_token_id"] = nullptr;
  write_safetensors(folder / "model.safetensors", weights);
  write_atomically(folder / "config.json", {to_text(config, 2), "\n"});
}

void copy_tokenizer(const Path& from, const Path& to) {
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja"}) {
    if (!std::filesystem::exists(from / name) || std::filesystem::exists(to / name)) continue;
    write_atomically(to / name, {read_text(from / name)});
  }
}

}  // namespace twinstep

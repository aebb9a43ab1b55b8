#include "harness/input/scenario/model_folder.h"

#include "harness/io/process/python.h"
#include "harness/io/safetensors.h"
#include "harness/spec/families/model_config.h"

namespace twinstep {

namespace {

// `part` is "config", "tokenizer" or "model".
Path download(const std::string& name, const std::string& revision, const char* part,
              const std::string& where) {
  const Json request{{"download", name}, {"revision", revision}, {"part", part}};
  return ModelHelper().ask(request, where).at("folder").get<std::string>();
}

// A name on the hub is NAME or OWNER/NAME. A mistyped path should not be sent there.
bool may_be_on_hub(const Path& name) {
  std::error_code error;
  return !std::filesystem::exists(name, error) && glob_matches("[A-Za-z0-9]*", name) &&
         name.extension() != ".json" && std::ranges::count(name.string(), '/') <= 1 &&
         !std::filesystem::exists(name.parent_path(), error);
}

Path download_missing(const Path& name, const char* part) {
  try {
    return download(name, "main", part, "as a name on the hub");
  } catch (const std::runtime_error& failure) {
    throw InputError("{}: there is no such file or folder; {}", name.string(), failure.what());
  }
}

}  // namespace

Path download_model(const std::string& name, const std::string& revision, ConfigUse use,
                    const std::string& where) {
  return download(name, revision, use == ConfigUse::count ? "config" : "model", where);
}

Path find_config(const Path& model) {
  if (std::error_code error; std::filesystem::is_directory(model, error))
    return model / "config.json";
  return may_be_on_hub(model) ? download_missing(model, "config") / "config.json" : model;
}

Path find_tokenizer(const Path& name, const Path& folder) {
  Path path = folder / name;
  if (path.filename() == "tokenizer.json") return std::filesystem::absolute(path).parent_path();
  if (std::error_code error; std::filesystem::exists(path, error)) return path;
  return may_be_on_hub(name) ? download_missing(name, "tokenizer") : path;
}

DataSpec with_tokenizer_found(DataSpec data) {
  if (data.tokenizer == "bytes" && !std::filesystem::exists("bytes")) data.tokenizer.reset();
  if (data.tokenizer) data.tokenizer = find_tokenizer(*data.tokenizer, "");
  return data;
}

Settings read_config_file(const Path& file) {
  Settings config(parse_python_json(read_text(file), file.string()), file.string());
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

void copy_tokenizer(const DataSpec& data, const Path& to) {
  if (!data.tokenizer) return;
  const Path& from = *data.tokenizer;
  if (data.chat_template && !std::filesystem::exists(to / "chat_template.jinja"))
    write_atomically(to / "chat_template.jinja", {read_text(*data.chat_template)});
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja"}) {
    if (!std::filesystem::exists(from / name) || std::filesystem::exists(to / name)) continue;
    write_atomically(to / name, {read_text(from / name)});
  }
}

}  // namespace twinstep

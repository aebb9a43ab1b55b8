#include "harness/input/scenario/library_model.h"

#include "harness/io/errors.h"
#include "harness/io/process/python.h"
#include "harness/spec/families/model_config.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

std::string counting_command(const LibraryConfig& config) {
  if (const auto& python = python_with_torch())
    return "exec " + python_command("twinstep.counting", *python);
  if (!config.refusal.empty()) throw InputError("{}", config.refusal);
  throw RunError(
      "{}: counting this family needs a Python with PyTorch and transformers; install them, or "
      "choose one by TWINSTEP_PYTHON",
      config.where);
}

Parameter parameter_from(const Json& json) {
  using enum ParameterRole;
  static const std::map<std::string, ParameterRole> kRoles{
      {"embedding", embedding}, {"matrix", matrix}, {"gain", gain}, {"head", head}};
  return {json.at("name"), json.at("shape"), kRoles.at(json.at("role")), json.at("idle")};
}

std::vector<std::string> notices_of(const Json& answer, const LibraryConfig& config) {
  std::vector<std::string> notices{fmt::format(
      "counted by running {}{} of transformers {} without weights, on {} tokens{}. Matrix "
      "products and convolutions count; element-wise work, such as a state space's scan, does not",
      answer.at("is_part") ? "the text model " : "", answer.at("architecture").get<std::string>(),
      answer.at("version").get<std::string>(),
      fmt::join(answer.at("probes").get<std::vector<int64_t>>(), ", "),
      answer.at("probes").size() > 1 ? ", from which other lengths follow" : "")};
  if (answer.at("is_part")) notices.emplace_back("its towers for images or sound are not counted");
  if (const std::vector<std::string> operators = answer.at("uncounted"); !operators.empty())
    notices.push_back(
        fmt::format("products within {} are not counted", fmt::join(operators, ", ")));
  if (!config.refusal.empty())
    notices.push_back("our own formula does not cover it: " + config.refusal);
  return notices;
}

}  // namespace

std::variant<ModelSpec, LibraryConfig> read_config_to_count(Settings config,
                                                            std::vector<std::string>& notices) {
  LibraryConfig whole{config.json(), config.locate("model_type")};
  if (!is_own_family(config)) return whole;
  try {
    return read_model_config(config, ConfigUse::count, notices);
  } catch (const InputError& refusal) {
    const auto is_slip = [&](const std::string& key) {
      return config.resembles_known_key(key) &&
             std::string_view(refusal.what()).starts_with(config.locate(key));
    };
    if (!whole.settings.contains("model_type") ||
        std::ranges::any_of(config.unknown_keys(), is_slip))
      throw;
    whole.refusal = refusal.what();
    return whole;
  }
}

LibraryModel::LibraryModel(const LibraryConfig& config, Precision precision,
                           std::optional<int64_t> length, bool is_only_length)
    : where_(config.where), process_("Python, which counts the model,", counting_command(config)) {
  Json answer = process_.exchange({{"config", config.settings},
                                   {"dtype", precision == Precision::fp32 ? "float32" : "bfloat16"},
                                   {"length", length ? Json(*length) : Json()},
                                   {"is_only_length", is_only_length}});
  if (answer.contains("error") && !config.refusal.empty()) throw InputError("{}", config.refusal);
  answer = require_no_error(std::move(answer), where_);
  architecture = answer.at("architecture");
  vocab_size = answer.at("vocab_size");
  hidden_size = answer.at("hidden_size");
  if (!answer.at("positions").is_null()) positions = answer.at("positions");
  tied_head = answer.at("tied_head");
  for (const Json& group : answer.at("groups"))
    std::ranges::transform(group, std::back_inserter(groups.emplace_back()), parameter_from);
  per_target = answer.at("per_target");
  per_pair = answer.at("per_pair");
  saved_in_blocks = answer.at("saved_in_blocks");
  saved_elsewhere = answer.at("saved_elsewhere");
  notices = notices_of(answer, config);
}

LibraryModel::MultiplyAdds LibraryModel::of_document(int64_t length) {
  const auto [place, is_new] = by_length_.try_emplace(length);
  if (is_new && length > 0) {
    const Json answer = require_no_error(process_.exchange({{"length", length}}), where_);
    place->second = {FlopCount::parse(answer.at("needed")),
                     FlopCount::parse(answer.at("executed"))};
  }
  return place->second;
}

}  // namespace twinstep

#pragma once

// Checks and options that several commands share.

#include "harness/cli/commands.h"

#include <fmt/format.h>
#include <CLI/CLI.hpp>

namespace twinstep {

inline CLI::Validator count(int64_t lowest = 1) {
  return CLI::Range(lowest, int64_t{INT32_MAX}).description("");
}

// CLI::Range lets NaN through.
inline CLI::Validator number_from(double lowest) {
  return {[lowest](const std::string& text) {
            const double number = std::strtod(text.c_str(), nullptr);
            return !text.empty() && std::isfinite(number) && number >= lowest
                       ? std::string()
                       : fmt::format("{} must be a finite number of at least {}", text, lowest);
          },
          ""};
}

/// Refuses a blank value, which is what an unset variable of a CI system expands to.
inline CLI::Validator not_blank() {
  return {[](const std::string& text) {
            return text.find_first_not_of(" \t\n") == std::string::npos ? "it is empty" : "";
          },
          ""};
}

/// Turns "5%" into 0.05. A bare number is a fraction, unless it might be meant as a percentage.
inline CLI::Validator share() {
  return {[](std::string& text) {
            char* end = nullptr;
            const double number = std::strtod(text.c_str(), &end);
            const bool percent = std::string_view(end) == "%";
            if (end == text.c_str() || !std::isfinite(number) || number < 0 ||
                (!percent && (*end != '\0' || number >= 1))) {
              return fmt::format("{} must be a percentage such as 5%, or a fraction below 1", text);
            }
            text = fmt::format("{}", percent ? number / 100 : number);
            return std::string();
          },
          ""};
}

// By callback, since CLI11 would take a value such as [0.9,0.95] for a list of its own.
inline CLI::Option* add_repeatable(CLI::App& command, const char* name,
                                   std::vector<std::string>& values, const char* help) {
  const auto add = [&values](const std::string& each) { values.push_back(each); };
  return command.add_option_function<std::string>(name, add, help)->trigger_on_parse();
}

inline void add_overrides(CLI::App& command, ScenarioRequest& request) {
  add_repeatable(command, "--set", request.overrides,
                 "Change a scenario key; repeatable. A TOML value, or a bare string")
      ->type_name("KEY=VALUE");
}

inline void add_accept(CLI::App& command, Demands& demands) {
  const auto keep = [&demands](const std::vector<std::string>& given) {
    for (const std::string& name : given) {
      const std::optional<Cause> cause = cause_named(name);
      if (!cause)
        throw CLI::ValidationError("--accept", name + " is no cause; see docs/reference/causes.md");
      demands.accepted.insert(*cause);
    }
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--accept", keep, "Assume these known faults, say so, and judge everything else")
      ->type_name("CAUSE,...")
      ->delimiter(',')
      ->allow_extra_args(false);
}

inline void add_require(CLI::App& command, Demands& demands, const char* usual) {
  const auto all = names_of(Stage{});
  std::vector<std::string> known(all.begin(), all.begin() + static_cast<int>(Stage::crash));
  for (const TrainerPart part : kParts) known.push_back(name_of(part));
  const auto keep = [&demands, known](const std::vector<std::string>& given) {
    Demands wanted;
    for (const std::string& name : known) {
      if (std::ranges::count(given, name) > 0) require(wanted, name);
    }
    if (wanted.required) demands.required = wanted.required;
    demands.defined = wanted.defined;
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--require", keep,
          fmt::format("No pass without these stages (default: {}), or with one of these parts "
                      "taken as written: model, objective, optimizer",
                      usual))
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("STAGE,...")
      ->check(CLI::IsMember(known));
}

inline void add_record_options(CLI::App& command, DataSpec& data) {
  const auto choices = names_of(Overlong{});
  command
      .add_option_function<std::string>(
          "--overlong",
          [&data, choices](const std::string& name) {
            data.overlong =
                static_cast<Overlong>(std::ranges::find(choices, name) - choices.begin());
          },
          "What becomes of longer records (default: split)")
      ->check(CLI::IsMember(std::vector<std::string>(choices.begin(), choices.end())));
  CLI::Option* tokenizer =
      command
          .add_option("--tokenizer", data.tokenizer,
                      "A folder with tokenizer.json, or a name on the hub (default: bytes)")
          ->type_name("DIR|NAME");
  command.add_option("--chat-template", data.chat_template, "In place of the tokenizer's own")
      ->type_name("FILE")
      ->needs(tokenizer);
  command.add_option("--ignore-fields", data.ignore_fields, "Read records without these")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("NAME,...");
  command.add_option("--prompt-field", data.prompt_field)->capture_default_str();
  command.add_option("--completion-field", data.completion_field)->capture_default_str();
}

}  // namespace twinstep

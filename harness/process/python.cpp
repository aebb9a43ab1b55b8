#include "harness/process/python.h"

#include "harness/contract/errors.h"

#include <filesystem>

namespace twinstep {

std::string python_command(const std::string& module) {
  const char* chosen = std::getenv("TWINSTEP_PYTHON");
  const char* own = TWINSTEP_SOURCE_PYTHON;
  const char* python = chosen != nullptr ? chosen : std::filesystem::exists(own) ? own : "python3";
  return fmt::format("{} -m twinstep.{}", shell_word(python), module);
}

ModelHelper::ModelHelper()
    : process_("Python, which needs the package twinstep[models] (TWINSTEP_PYTHON chooses which),",
               "exec " + python_command("_models")) {}

Json ModelHelper::ask(const Json& request, const std::string& where) {
  Json answer = process_.exchange(request);
  if (!answer.contains("error")) return answer;
  const auto message = fmt::format("{}: {}", where, answer["error"].get<std::string>());
  if (answer.value("bad_input", true)) throw InputError("{}", message);
  throw RunError("{}", message);
}

}  // namespace twinstep

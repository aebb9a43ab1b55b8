#include "harness/io/process/python.h"

#include "harness/io/errors.h"
#include "harness/io/process/places.h"
#include "harness/io/process/shell.h"

namespace twinstep {

std::string python_command(const std::string& module) {
  std::string python = "python3";
  if (const char* chosen = std::getenv("TWINSTEP_PYTHON")) {
    python = chosen;
  } else if (const auto checkout = own_checkout()) {
    python = *checkout / "ci" / "setup" / "python";
  }
  // PYTHONSAFEPATH keeps the working folder's files from standing in for modules.
  return fmt::format(
      R"(env PYTHONSAFEPATH=1 PYTHONPATH={}"${{PYTHONPATH:+:$PYTHONPATH}}" {} -B -m {})",
      shell_word(shipped_python_path()), shell_word(python), module);
}

const std::optional<std::string>& python_with_torch() {
  static const auto found = []() -> std::optional<std::string> {
    const char* chosen = std::getenv("TWINSTEP_PYTHON");
    std::string python = chosen != nullptr ? chosen : "python3";
    const char* has_torch = "import importlib.util as u; exit(u.find_spec('torch') is None)";
    if (run_shell(shell_words({python, "-c", has_torch}) + " 2>/dev/null").exit_code == 0)
      return python;
    const auto checkout = own_checkout();
    if (chosen != nullptr || !checkout) return std::nullopt;
    const ShellEnding prefix = run_shell(shell_words({*checkout / "ci" / "environment", "python"}));
    return prefix.exit_code == 0 ? std::optional(prefix.output + "/bin/python") : std::nullopt;
  }();
  return found;
}

ModelHelper::ModelHelper()
    : process_(
          "Python, which needs tokenizers, huggingface_hub and jinja2 (TWINSTEP_PYTHON chooses "
          "which),",
          "exec " + python_command("twinstep._models")) {}

Json ModelHelper::ask(const Json& request, const std::string& where) {
  Json answer = process_.exchange(request);
  if (!answer.contains("error")) return answer;
  const auto message = fmt::format("{}: {}", where, answer["error"].get<std::string>());
  if (answer.value("bad_input", true)) throw InputError("{}", message);
  throw RunError("{}", message);
}

}  // namespace twinstep

#include "harness/io/process/python.h"

#include "harness/io/errors.h"
#include "harness/io/process/places.h"
#include "harness/io/process/shell.h"

namespace twinstep {
namespace {

// The wheel's command sets this to the Python that it is installed in.
constexpr const char* kWheelPython = "TWINSTEP_WHEEL_PYTHON";

bool has_torch(const std::string& python) {
  const char* probe = "import importlib.util as u; exit(u.find_spec('torch') is None)";
  return run_shell(shell_words({python, "-c", probe}) + " 2>/dev/null").exit_code == 0;
}

}  // namespace

std::string python_command(const std::string& module) {
  std::string python = "python3";
  if (const char* chosen = std::getenv("TWINSTEP_PYTHON")) {
    python = chosen;
  } else if (const auto checkout = own_checkout()) {
    python = *checkout / "ci" / "setup" / "python";
  } else if (const char* installer = std::getenv(kWheelPython)) {
    python = installer;
  }
  return python_command(module, python);
}

std::string python_command(const std::string& module, const std::string& python) {
  // PYTHONSAFEPATH keeps the working folder's files from standing in for modules.
  return fmt::format(
      R"(env PYTHONSAFEPATH=1 PYTHONPATH={}"${{PYTHONPATH:+:$PYTHONPATH}}" {} -B -m {})",
      shell_word(shipped_python_path()), shell_word(python), module);
}

const std::optional<std::string>& python_with_torch() {
  static const auto found = []() -> std::optional<std::string> {
    if (const char* chosen = std::getenv("TWINSTEP_PYTHON"))
      return has_torch(chosen) ? std::optional(chosen) : std::nullopt;
    const char* installer = std::getenv(kWheelPython);
    if (installer != nullptr && has_torch(installer)) return installer;
    if (has_torch("python3")) return "python3";
    const auto checkout = own_checkout();
    if (!checkout) return std::nullopt;
    const ShellEnding prefix = run_shell(shell_words({*checkout / "ci" / "environment", "python"}));
    return prefix.exit_code == 0 ? std::optional(prefix.output + "/bin/python") : std::nullopt;
  }();
  return found;
}

ModelHelper::ModelHelper()
    : process_("Python, which needs transformers and jinja2 (TWINSTEP_PYTHON chooses which),",
               "exec " + python_command("twinstep._models")) {}

Json ModelHelper::ask(const Json& request, const std::string& where) {
  return require_no_error(process_.exchange(request), where);
}

Json require_no_error(Json answer, const std::string& where) {
  if (!answer.contains("error")) return answer;
  const auto message = fmt::format("{}: {}", where, answer["error"].get<std::string>());
  if (answer.value("bad_input", true)) throw InputError("{}", message);
  throw RunError("{}", message);
}

}  // namespace twinstep

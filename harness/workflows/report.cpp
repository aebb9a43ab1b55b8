#include "harness/cli/commands.h"
#include "harness/io/errors.h"
#include "harness/io/process/python.h"
#include "harness/io/process/shell.h"

namespace twinstep {

CommandResult report_command(const ReportOptions& options) {
  std::vector<std::string> words{"--out=" + options.out.string(), "--format=" + options.format};
  if (options.figures) words.push_back("--figures=" + options.figures->string());
  for (const Path& result : options.results) {
    words.push_back(result.string().starts_with('-') ? "." / result : result);
  }
  const ShellEnding python =
      run_shell(python_command("twinstep_reports") + " " + shell_words(words));
  const auto code = static_cast<ExitCode>(python.exit_code);
  if (code == ExitCode::ok) fmt::print("report: {}\n", python.output);
  // With these it has said why itself.
  if (code == ExitCode::ok || code == ExitCode::bad_input || code == ExitCode::unfinished) {
    return {code};
  }
  throw RunError("{} was not drawn: Python exited with {}; TWINSTEP_PYTHON chooses which one runs",
                 options.out.string(), python.exit_code);
}

}  // namespace twinstep

#include "harness/workflows/report.h"

#include "harness/io/errors.h"
#include "harness/io/process/python.h"
#include "harness/io/process/shell.h"

namespace twinstep {

ReportResult draw_report(const ReportRequest& request) {
  std::vector<std::string> words{"--out=" + request.out.string(), "--format=" + request.format};
  if (request.figures) words.push_back("--figures=" + request.figures->string());
  for (const Path& result : request.results) {
    words.push_back(result.string().starts_with('-') ? "." / result : result);
  }
  const ShellEnding python =
      run_shell(python_command("twinstep_reports") + " " + shell_words(words));
  const auto code = static_cast<ExitCode>(python.exit_code);
  // With codes 2 and 4, Python has written its own message.
  if (code == ExitCode::ok || code == ExitCode::bad_input || code == ExitCode::unfinished) {
    return {.exit_code = code, .written = python.output};
  }
  throw RunError("{} was not drawn: Python exited with {}; TWINSTEP_PYTHON chooses which one runs",
                 request.out.string(), python.exit_code);
}

}  // namespace twinstep

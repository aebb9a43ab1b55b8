#include "harness/workflows/gate/base.h"

#include "harness/io/errors.h"
#include "harness/io/process/places.h"
#include "harness/io/process/shell.h"
#include "harness/io/process/temporary_folder.h"

namespace twinstep {
namespace {

Path repository() {
  const std::optional<Path> checkout = own_checkout();
  if (checkout && std::filesystem::exists(*checkout / ".git")) return *checkout;
  throw InputError(
      "--base builds a revision of Twinstep's repository, and this program does not run from a "
      "clone of it; use --base-program, or --base-command and --head-command");
}

}  // namespace

std::string commit_of(const std::string& revision) {
  const ShellEnding git =
      run_shell(shell_words({"git", "-C", repository(), "rev-parse", "--verify", "--quiet",
                             "--end-of-options", revision + "^{commit}"}));
  if (git.exit_code == 0 && !git.output.starts_with('^')) return git.output;
  throw InputError("--base {}: no such commit in {}; if the clone is shallow, fetch it first",
                   revision, repository().string());
}

Path build_commit(const std::string& commit) {
  const ShellEnding build =
      run_shell(shell_words({repository() / "ci" / "setup" / "revision", commit}));
  if (build.exit_code == 0) return build.output;
  throw RunError("the base, {:.12}, could not be built; see the messages above", commit);
}

std::string version_of(const Path& program) {
  const ShellEnding answer = run_shell(shell_words({program, "--version"}));
  if (answer.exit_code == 0 && answer.output.starts_with("twinstep ")) return answer.output;
  throw InputError("--base-program {}: that is not a twinstep program that runs here",
                   program.string());
}

Json run_result_of(const ProgramOnScenario& trainer, double patience) {
  const TemporaryFolder folder;
  const Path file = folder.path() / "result.json";
  const std::string command = trainer.command("run", {"--min-time", "0", "--json", file});
  const bool ended =
      timed_shell_command(trainer.name, command + " || true")->measure(patience).has_value();
  if (ended && std::filesystem::exists(file)) return parse_json(read_text(file), file);
  return {{"verdict", "error"},
          {"reason", ended ? "it ended without a result"
                           : fmt::format("it had not ended after {:.0f} s", patience)},
          {"scenarios", Json::array()}};
}

}  // namespace twinstep

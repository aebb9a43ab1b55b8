#include "harness/workflows/watch/watch.h"

#include "harness/io/errors.h"
#include "harness/io/process/child_process.h"
#include "harness/workflows/check/attached_command.h"
#include "harness/workflows/check/case_writer.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/watch/watch_folder.h"

#include <csignal>
#include <random>

namespace twinstep {
namespace {

constexpr double kSecondsForTheJudge = 330;  // which may be making a case when the run ends
constexpr std::array kForwardedSignals{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};

volatile std::sig_atomic_t watched_process = 0;

// A terminal signals the whole group, and so has reached the command already.
void forward_signal(int signal, siginfo_t* details, void* /*context*/) {
  if (details->si_code != SI_KERNEL && watched_process > 0) kill(watched_process, signal);
}

int run_to_its_end(const std::vector<std::string>& command, const Json& options) {
  std::vector<std::string> words = recorder_environment(options);
  words.insert(words.begin(), "env");
  // Through a shell, since `env` would take a program with = in its path for a variable.
  words.insert(words.end(), {"/bin/sh", "-c", R"(exec "$@")", "twinstep"});
  words.insert(words.end(), command.begin(), command.end());
  ChildProcess child({.name = "the command",
                      .program = "/usr/bin/env",
                      .arguments = words,
                      .on_parent_death = OnParentDeath::keep_running});
  watched_process = child.id();
  struct sigaction action{};
  action.sa_sigaction = forward_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : kForwardedSignals) sigaction(signal, &action, nullptr);
  const int code = child.wait().code;
  watched_process = 0;
  for (const int signal : kForwardedSignals) std::signal(signal, SIG_DFL);
  return code;
}

std::string absolute_or_empty(const Path& path) {
  return path.empty() ? "" : std::filesystem::absolute(path).string();
}

Json options_for(const WatchRequest& request) {
  std::vector<std::string> words{"watch", "--out", request.out, "--"};
  words.insert(words.end(), request.command.begin(), request.command.end());
  std::random_device chance;
  return {{"out", absolute_or_empty(request.out)},
          {"name", name_of_command(request.command)},
          {"command", command_line(words)},
          {"run", fmt::format("{:08x}{:08x}", chance(), chance())},
          {"every", request.every},
          {"stop", request.stop},
          {"case", absolute_or_empty(request.case_folder)},
          {"accept", accepted_names(request.demands)},
          {"full", request.effort == Effort::full}};
}

// Where the folder is shared, the result may be that of rank 0 on another machine.
void complete_result(const WatchRequest& request, const Json& options, int code, Json& result) {
  const WatchFolder folder(request.out, kSecondsForTheJudge);
  result = folder.read_result().value_or(result);
  if (watch_of(result).at("run") != options.at("run")) return;
  Json& scenario = result["scenarios"][0];
  if (scenario["watch"]["ended"] == false && scenario["watch"]["steps"] > 0) {
    scenario["notices"].push_back(fmt::format(
        "the watching ended soon after step {}, since its judge died or could not write",
        scenario["watch"]["last_step"].get<int64_t>()));
  }
  if (code != 0) scenario["notices"].push_back(fmt::format("the command exited with {}", code));
  scenario["watch"].update({{"ended", true}, {"exit_code", code}});
  folder.write_result(result);
}

}  // namespace

WatchOutcome watch_run(const WatchRequest& request, Observer& observer) {
  if (!request.case_folder.empty() && !exists(request.case_folder / "repro.py"))
    require_room_for_case(request.case_folder);
  const Json options = options_for(request);
  Json result = WatchResult(options.at("name"), options.at("command"), options.at("run")).json();
  try {
    const WatchFolder folder(request.out, /*patience_seconds=*/2);
    folder.set_earlier_aside();
    folder.write_result(result);
  } catch (
      const RunError& error) {  // such as a full disk, which must not keep the run from starting
    observer.milestone(message_of(error));
  }
  const int code = run_to_its_end(request.command, {{"watch", options}});
  try {
    complete_result(request, options, code, result);
  } catch (const std::exception& error) {
    result["scenarios"][0]["notices"].push_back(message_of(error));
  }
  return {code != 0 ? code : static_cast<int>(!result.at("incidents").empty()), result};
}

}  // namespace twinstep

#include "harness/io/process/process_tree.h"

#include "harness/io/errors.h"
#include "harness/io/process/places.h"
#include "harness/io/process/supervisor.h"

#include <unistd.h>

#include <csignal>

namespace twinstep {
namespace {

ChildSpec supervisor_of(const std::vector<std::string>& command, std::vector<std::string> of_env,
                        const TemporaryFolder& scratch, const FileProtection* protection,
                        const Descriptor& lifeline) {
  // Through a shell, since `env` would take a program with = in its path for a variable.
  of_env.insert(of_env.end(), {"/bin/sh", "-c", R"(exec "$@")", "twinstep"});
  of_env.insert(of_env.end(), command.begin(), command.end());
  // In a session of its own, so that Ctrl-C cannot end it before it has ended the others, and so
  // that the command gets no signal on which it might save a model that was only a test.
  ChildSpec child{.name = "the command",
                  .program = own_program(),
                  .descriptors = {{STDOUT_FILENO, STDERR_FILENO},
                                  {kLifeline, lifeline.get()},
                                  {kLastHold, scratch.hold()}},
                  .on_parent_death = OnParentDeath::outlive_group};
  ProtectionSpec spec;
  if (protection != nullptr) {
    spec = protection->spec();
    spec.writable.push_back(std::filesystem::canonical(scratch.path()));
    int target = kLifeline;
    for (const int hold : protection->holds()) child.descriptors[++target] = hold;
  }
  child.arguments = supervisor_arguments(protection != nullptr ? &spec : nullptr, of_env);
  child.arguments.insert(child.arguments.begin(), {"twinstep", std::string(kSupervisorCommand)});
  return child;
}

}  // namespace

ProcessTree::ProcessTree(const std::vector<std::string>& command,
                         const std::vector<std::string>& environment,
                         const TemporaryFolder& scratch, const FileProtection* protection)
    : supervisor_(supervisor_of(command, environment, scratch, protection, lifeline_.theirs)) {
  lifeline_.theirs = {};
  const std::optional<std::string> refusal = receive_line(lifeline_.ours);
  if (refusal == "") return;
  if (protection == nullptr) throw RunError("cannot start the command");
  throw RunError(
      "the command was not started, since your files cannot be protected from it here ({}); allow "
      "ptrace and seccomp, or let its writes stand with --keep-files",
      refusal.value_or("the tracer was killed"));
}

ProcessTree::~ProcessTree() {
  lifeline_.ours = {};
  supervisor_.wait();
}

std::optional<int> ProcessTree::wait_for(double seconds) {
  const auto status = supervisor_.wait_for(seconds);
  return status ? std::optional(status->code) : std::nullopt;
}

std::vector<pid_t> ProcessTree::members() const { return descendants_of(supervisor_.id()); }

ProcessUsage ProcessTree::usage() const {
  std::vector<pid_t> processes = members();
  processes.push_back(supervisor_.id());
  return usage_of(processes);
}

void ProcessTree::freeze() {
  frozen_ = members();
  for (const pid_t pid : frozen_) kill(pid, SIGSTOP);
}

void ProcessTree::thaw() {
  for (const pid_t pid : std::exchange(frozen_, {})) kill(pid, SIGCONT);
}

}  // namespace twinstep

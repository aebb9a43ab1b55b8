#include "harness/io/process/child_process.h"

#include "harness/io/errors.h"
#include "harness/io/process/descriptor.h"
#include "harness/io/process/shell.h"
#include "harness/testing/program.h"

#include <unistd.h>

#include <csignal>

namespace twinstep {
namespace {

using namespace testing;

std::string read_once(const Pipe& pipe) {
  std::string text(100, '\0');
  text.resize(std::max<ssize_t>(read(pipe.read_end.get(), text.data(), text.size()), 0));
  return text;
}

TEST(ChildProcess, TellsAnExitCodeFromASignal) {
  const ExitStatus exited = ChildProcess({.arguments = {"sh", "-c", "exit 137"}}).wait();
  EXPECT_EQ(exited.code, 137);
  EXPECT_EQ(exited.signal, 0);

  ChildProcess sleeper({.arguments = {"sh", "-c", "exec sleep 600"}});
  EXPECT_FALSE(sleeper.wait_for(0.01));
  sleeper.kill();
  EXPECT_EQ(sleeper.wait().code, 137);
  EXPECT_EQ(sleeper.wait().signal, SIGKILL);
}

TEST(ChildProcess, GetsItsArgumentsAsTheyAreAndDescriptorsThatSwapNumbers) {
  const Pipe first = open_pipe();
  const Pipe second = open_pipe();
  const int a = first.write_end.get();
  const int b = second.write_end.get();
  const std::string script =
      fmt::format(R"(printf '[%s]' "$@" >/dev/fd/{}; printf other >/dev/fd/{})", a, b);
  ChildProcess child(
      {.arguments = {"sh", "-c", script, "sh", "", "\"a b\""}, .descriptors = {{a, b}, {b, a}}});
  ASSERT_EQ(child.wait().code, 0);
  EXPECT_EQ(read_once(second), "[][\"a b\"]");
  EXPECT_EQ(read_once(first), "other");
}

TEST(ChildProcess, WhatAGroupsLeaderLeftRunningEndsWithTheObject) {
  const Pipe output = open_pipe();
  std::optional<ChildProcess> child(
      std::in_place, ChildSpec{.arguments = {"sh", "-c", "sleep 600 & echo $!"},
                               .descriptors = {{STDOUT_FILENO, output.write_end.get()}},
                               .on_parent_death = OnParentDeath::kill_group});
  ASSERT_EQ(child->wait().code, 0);
  const pid_t grandchild = std::stoi(read_once(output));
  EXPECT_TRUE(is_running(grandchild));
  child.reset();
  EXPECT_TRUE(eventually([&] { return !is_running(grandchild); }));
}

TEST(ChildProcess, AMissingProgramIsNamed) {
  const Scratch scratch;
  const ChildSpec spec{.name = "a peer", .program = scratch.path() / "none", .arguments = {"none"}};
  EXPECT_THAT([&] { ChildProcess child(spec); },
              ::testing::ThrowsMessage<RunError>(HasSubstr("cannot start a peer: No such file")));
}

TEST(RunShell, ReadsNothingAndReturnsTheOutputAndTheCode) {
  const ShellEnding ending = run_shell("cat; echo one; echo two >/dev/stdout; exit 3");
  EXPECT_EQ(ending.output, "one\ntwo");
  EXPECT_EQ(ending.exit_code, 3);
}

}  // namespace
}  // namespace twinstep

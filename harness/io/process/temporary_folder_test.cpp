#include "harness/io/process/temporary_folder.h"

#include "harness/io/process/shell.h"
#include "harness/testing/program.h"

#include <csignal>

namespace twinstep {
namespace {

using namespace testing;
namespace fs = std::filesystem;

TEST(TemporaryFolder, GoesWithAllThatIsInIt) {
  std::optional<Scratch> folder(std::in_place);
  const Path path = folder->path();
  const Scratch younger;  // whose shell must not keep the other's input open
  ASSERT_TRUE(fs::exists(folder->write("a/b", "c")));
  folder.reset();
  EXPECT_FALSE(fs::exists(path));
  EXPECT_TRUE(fs::exists(younger.path()));
}

TEST(TemporaryFolder, GoesWhenASignalEndsTheProgram) {
  for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
    const Scratch scratch;
    const Path temporary = scratch.path() / "it's temporary";
    const Path started = scratch.path() / "started";
    fs::create_directory(temporary);
    RunningProgram program({"gate", "--base-command", "true", "--head-command",
                            "touch " + shell_word(started) + "; exec sleep 600"},
                           {"env", "TMPDIR=" + temporary.string()});
    ASSERT_TRUE(eventually([&] { return fs::exists(started); }));
    ASSERT_FALSE(fs::is_empty(temporary));
    // A terminal or a CI system signals the group; the kernel, short of memory, kills one process.
    kill(signal == SIGKILL ? program.pid() : -program.pid(), signal);
    EXPECT_EQ(program.wait().exit_code, 128 + signal);
    EXPECT_TRUE(eventually([&] { return fs::is_empty(temporary); })) << strsignal(signal);
  }
}

}  // namespace
}  // namespace twinstep

// The ranks' processes: how they start, and what happens when one is lost.

#include "harness/testing/program.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

namespace twinstep {
namespace {

using namespace testing;
namespace fs = std::filesystem;

class Ranks : public ::testing::Test {
 protected:
  Words train(const Words& settings, const std::string& folder = "out") const {
    return with_settings(
        {"train", scenario, "--out", scratch.path() / folder, "--peak-tflops", "1"}, settings);
  }
  bool is_training() const {
    return eventually([&] { return fs::exists(scratch.path() / "out/log.jsonl"); });
  }

  /// Three ranks, started as any launcher would.
  static std::vector<std::unique_ptr<RunningProgram>> launch(const Words& arguments) {
    const std::string port = fmt::format("MASTER_PORT={}", free_port());
    std::vector<std::unique_ptr<RunningProgram>> ranks(3);
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      ranks[rank] = std::make_unique<RunningProgram>(
          arguments, Words{"env", "WORLD_SIZE=3", "MASTER_ADDR=127.0.0.1", port,
                           fmt::format("RANK={}", rank), fmt::format("LOCAL_RANK={}", rank)});
    }
    return ranks;
  }

  static int free_port() {
    const int probe = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    EXPECT_EQ(bind(probe, reinterpret_cast<sockaddr*>(&address), size), 0);
    getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size);
    close(probe);
    return ntohs(address.sin_port);
  }

  /// The local addresses of a process's TCP sockets, in the kernel's hexadecimal.
  static std::set<std::string> addresses_of(pid_t pid) {
    std::set<std::string> sockets;
    std::error_code ignored;
    for (const Path& link : fs::directory_iterator(fmt::format("/proc/{}/fd", pid)))
      sockets.insert(fs::read_symlink(link, ignored));
    std::set<std::string> addresses;
    for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
      std::ifstream file(table);
      for (std::string line; std::getline(file, line);) {
        std::istringstream stream(line);
        const Words cells(std::istream_iterator<std::string>(stream), {});
        if (!sockets.contains("socket:[" + cells.at(9) + "]")) continue;
        const std::string address = cells[1].substr(0, cells[1].find(':'));
        addresses.insert(address.starts_with("0000000000000000FFFF0000") ? address.substr(24)
                                                                         : address);
      }
    }
    return addresses;
  }

  Scratch scratch;
  Path scenario = write_small_scenario(
      scratch, "[zero]\nranks = 3\nstage = 3\noffload = true\nstall_seconds = 3");
};

TEST_F(Ranks, AKilledOrStalledOneEndsTheRunWithItsNumberAndNoProcessLeft) {
  for (const auto& [signal, rank, message] : {std::tuple{SIGKILL, 1, "rank 1 died of signal 9"},
                                              {SIGKILL, 0, "rank 0 died"},
                                              {SIGSTOP, 2, "rank 2 stalled"}}) {
    fs::remove_all(scratch.path() / "out");
    RunningProgram program(train({"steps=1000000"}));
    ASSERT_TRUE(is_training());
    const std::vector<pid_t> children = program.children();
    ASSERT_EQ(children.size(), 3);
    kill(children[rank], signal);
    const Ending ending = program.wait();
    EXPECT_EQ(ending.exit_code, 4);
    EXPECT_THAT(ending.err, HasSubstr(message));
    EXPECT_EQ(ending.scenario()["first_divergence"]["stage"], "crash");
    EXPECT_FALSE(std::ranges::any_of(children, is_running));
  }
}

TEST_F(Ranks, TalkOnLoopbackOnlyAndDieWithTheirParent) {
  RunningProgram program(train({"steps=1000000"}));
  ASSERT_TRUE(is_training());
  const std::vector<pid_t> children = program.children();
  ASSERT_EQ(children.size(), 3);
  EXPECT_THAT(addresses_of(program.pid()), IsEmpty());
  for (const pid_t child : children) EXPECT_THAT(addresses_of(child), ElementsAre("0100007F"));
  kill(children[0], SIGSTOP);  // even one that cannot notice
  kill(program.pid(), SIGKILL);
  EXPECT_TRUE(eventually([&] { return std::ranges::none_of(children, is_running); }));
}

TEST_F(Ranks, FromALauncherEndOnTheSameWeightsAsOurOwn) {
  const Json own = run_program(train({"threads=1"}, "own")).scenario().at("weights_sha256");
  for (const Words& arguments :
       {train({"threads=1", "zero.ranks=1"}),
        with_settings({"run", scenario, "--min-time", "0"}, {"threads=1"})}) {
    const auto ranks = launch(arguments);
    const Ending leader = ranks[0]->wait();
    ASSERT_EQ(leader.exit_code, 0) << leader.err;
    EXPECT_EQ(leader.scenario()["weights_sha256"], own);
    EXPECT_EQ(ranks[1]->wait().exit_code, 0);
    EXPECT_TRUE(ranks[2]->wait().json.is_null()) << "only rank 0 writes the result";
  }
}

TEST_F(Ranks, FromALauncherAllReportBadInput) {
  for (const auto& rank : launch(train({"steps=0"}))) EXPECT_EQ(rank->wait().exit_code, 2);
}

TEST_F(Ranks, FromALauncherNameALostOneAndAllLeave) {
  for (const auto& [signal, message] :
       {std::pair{SIGKILL, "rank 2 died"}, {SIGSTOP, "rank 2 stalled"}}) {
    fs::remove_all(scratch.path() / "out");
    const auto ranks = launch(train({"steps=1000000"}));
    ASSERT_TRUE(is_training());
    EXPECT_THAT(addresses_of(ranks[0]->pid()), ElementsAre("0100007F"));
    kill(ranks[2]->pid(), signal);
    const Ending leader = ranks[0]->wait();
    EXPECT_EQ(leader.exit_code, 4);
    EXPECT_THAT(leader.err, HasSubstr(message));
    EXPECT_EQ(ranks[1]->wait().exit_code, 4);
  }
}

}  // namespace
}  // namespace twinstep

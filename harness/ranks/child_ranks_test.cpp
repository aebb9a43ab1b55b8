// The parent's side, with shell scripts for ranks that hang or abort as no CPU run does.

#include "harness/ranks/child_ranks.h"

#include "harness/io/errors.h"
#include "harness/io/process/shell.h"
#include "harness/ranks/step_watch.h"
#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

using namespace testing;

class RecordingWire final : public Wire {
 public:
  std::string bytes;

 private:
  void write(std::span<const char> more) override { bytes.append(more.begin(), more.end()); }
  void read(std::span<char>) override { throw WireClosed("it only records"); }
};

class ScriptedRanks : public ::testing::Test {
 protected:
  /// A shell command that sends this message to the parent.
  std::string sends(const Json& body) {
    RecordingWire wire;
    wire.send({.body = body});
    const Path file = scratch.write(fmt::format("message-{}", messages_++), wire.bytes);
    return fmt::format("cat {} >&$socket\n", shell_word(file));
  }

  /// Rank i runs scripts[i].
  std::unique_ptr<ChildRanks> start(const std::vector<std::string>& scripts) {
    std::string text = "#!/usr/bin/env bash\nulimit -c 0\nsocket=$4\ncase $2 in\n";
    for (size_t rank = 0; rank < scripts.size(); ++rank) {
      text += fmt::format("{}) {} ;;\n", rank, scripts[rank]);
    }
    const Path program = scratch.write("rank", text + "esac\n");
    std::filesystem::permissions(program, std::filesystem::perms::owner_all);
    const ChildRanksSpec spec{
        .size = static_cast<int>(scripts.size()), .stall_seconds = 2, .timeout_seconds = 1};
    return std::make_unique<ChildRanks>(spec, program);
  }

  std::string failure_of(const std::vector<std::string>& scripts) {
    try {
      start(scripts)->call({});
    } catch (const RankFailure& failure) {
      return failure.what();
    }
    return "no failure";
  }

  std::string fails(const std::string& message, bool timed_out) {
    Json body = error_reply(std::runtime_error(message)).body;
    body["timed_out"] = timed_out;
    return sends(body) + kStays;
  }

  static constexpr const char* kStays = "exec sleep 600";
  Scratch scratch;

 private:
  int messages_ = 0;
};

TEST_F(ScriptedRanks, AHangIsKnownByTheWaitAndNotByTheWords) {
  const std::string done = sends(Json::object()) + kStays;
  EXPECT_THAT(failure_of({done, fails("any words", /*timed_out=*/true)}),
              HasSubstr("the ranks hang: rank 1 waited"));
  EXPECT_EQ(failure_of({done, fails("Timed out", /*timed_out=*/false)}),
            "rank 1 failed: Timed out");
  EXPECT_THAT(failure_of({kStays, fails("any words", /*timed_out=*/true)}),
              HasSubstr("rank 0 stalled: rank 1 waited for it"));
}

TEST_F(ScriptedRanks, AnAbortIsAHangOnlyAfterALongWait) {
  const auto aborts = [&](bool timed_out) {
    return sends({{"heartbeat", true}, {"timed_out", timed_out}}) + "kill -ABRT $$";
  };
  const std::string done = sends(Json::object()) + kStays;
  EXPECT_THAT(failure_of({done, aborts(true)}), HasSubstr("the ranks hang: rank 1 waited"));
  EXPECT_THAT(failure_of({done, aborts(false)}), HasSubstr("rank 1 died of signal 6"));
}

TEST_F(ScriptedRanks, HeartbeatsDoNotKeepAStepThatStandsStill) {
  const std::string beat = sends({{"heartbeat", true}, {"micro_batches", 1}});
  EXPECT_THAT(failure_of({"while " + beat + "do sleep 0.1; done"}),
              HasSubstr("rank 0 stalled: its step stood still for 3 s"));
}

TEST_F(ScriptedRanks, AStepThatMovesOnMayOutlastTheTimeout) {
  std::string script;
  for (int count = 0; count < 35; ++count) {
    script += sends({{"heartbeat", true}, {"micro_batches", count}}) + "sleep 0.1\n";
  }
  EXPECT_EQ(failure_of({script + sends(Json::object())}), "no failure");
}

TEST_F(ScriptedRanks, ARankThatIsToldToExitGetsTheTimeToDoSo) {
  const Path mark = scratch.path() / "left by itself";
  start({"head -c 1 <&$socket >/dev/null; sleep 0.2; touch " + shell_word(mark)}).reset();
  EXPECT_TRUE(std::filesystem::exists(mark));
}

TEST(StepWatch, AnErrorInALongStepThatWasMovingIsNoTimeout) {
  EXPECT_TRUE(looks_like_timeout(/*command_seconds=*/601, /*micro_batch_seconds=*/590, 600));
  EXPECT_FALSE(looks_like_timeout(/*command_seconds=*/900, /*micro_batch_seconds=*/5, 600));
  EXPECT_FALSE(looks_like_timeout(/*command_seconds=*/400, /*micro_batch_seconds=*/400, 600));
}

TEST(StepWatch, CountsMicroBatchesInStepsOnly) {
  StepWatch watch;
  watch.begin_command(/*must_move_on=*/true);
  watch.begin_micro_batch();
  EXPECT_EQ(watch.report(), (Json{{"timed_out", false}, {"micro_batches", 1}}));
  watch.begin_command(/*must_move_on=*/false);
  EXPECT_FALSE(watch.report().contains("micro_batches"));
}

}  // namespace
}  // namespace twinstep

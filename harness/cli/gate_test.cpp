#include "harness/input/scenario/scenario.h"
#include "harness/io/process/shell.h"
#include "harness/testing/program.h"

namespace twinstep {
namespace {

using namespace testing;
namespace fs = std::filesystem;

Ending gate_commands(const std::string& base, const std::string& head, const Words& more = {}) {
  Words words{"gate", "--base-command", base, "--head-command", head};
  words.insert(words.end(), more.begin(), more.end());
  return run_program(words);
}

// This program, behind some lines of shell that make it another.
Path disguised(const Scratch& scratch, const std::string& lines) {
  Path script =
      scratch.write("base program", fmt::format("#!/bin/sh\nreal={}\n{}\nexec \"$real\" \"$@\"\n",
                                                shell_word(TWINSTEP_PROGRAM), lines));
  fs::permissions(script, fs::perms::owner_all);
  return script;
}

TEST(Gate, WithoutTimeItIsInconclusiveWhichFailsOnlyIfStrict) {
  const Ending lenient = gate_commands("true", "true", {"--budget", "0"});
  EXPECT_EQ(lenient.exit_code, 0);
  EXPECT_EQ(lenient.json["answer"], "inconclusive");
  EXPECT_THAT(lenient.out, AllOf(HasSubstr("inconclusive"), HasSubstr("raise --budget")));
  EXPECT_EQ(gate_commands("true", "true", {"--budget", "0", "--strict"}).exit_code, 3);
}

TEST(Gate, RunsCommandsInSwappingOrder) {
  const Scratch scratch;
  const std::string log = shell_word(scratch.path() / "log");
  const Ending ending = gate_commands("printf b >>" + log, "echo noise; printf h >>" + log,
                                      {"--max-slowdown", "10000%"});
  EXPECT_EQ(ending.exit_code, 0) << ending.out;
  EXPECT_THAT(read_text(scratch.path() / "log"), ::testing::StartsWith("bhbhhbbhhb"));
  EXPECT_THAT(ending.out, Not(HasSubstr("noise")));
  EXPECT_EQ(ending.scenario()["gate"]["max_slowdown"], 100);
}

TEST(Gate, ACommandThatFailsIsNotFast) {
  const Ending failed = gate_commands("true", "echo broken >&2; exit 7");
  EXPECT_EQ(failed.exit_code, 4);
  EXPECT_THAT(failed.out, AllOf(HasSubstr("head command exited with 7"), HasSubstr("broken")));
  EXPECT_EQ(gate_commands("no-such-command-here", "true").exit_code, 2);
}

TEST(Gate, ACommandThatOutlastsTheBudgetIsEnded) {
  const Scratch scratch;
  const Path file = scratch.path() / "pid";
  const Ending ending =
      gate_commands("echo $$ >" + shell_word(file) + "; exec sleep 600", "true", {"--budget", "1"});
  EXPECT_EQ(ending.json["answer"], "inconclusive");
  EXPECT_TRUE(eventually([&] { return !is_running(std::stoi(read_text(file))); }));
}

TEST(LongGate, JudgesTheRegressionSetByDefaultAndTimesOnlyThoseThatAsk) {
  const Ending ending = run_program({"gate", "--base-program", TWINSTEP_PROGRAM, "--budget", "0"});
  ASSERT_EQ(ending.exit_code, 0) << ending.out << ending.err;
  Words timed;
  for (const Json& scenario : ending.json["scenarios"]) {
    EXPECT_EQ(scenario["verdict"], "pass");
    EXPECT_EQ(scenario["counts"]["steps"], scenario["scenario"]["steps"]);
    for (const char* stage : {"loss", "gradient", "update"}) {
      EXPECT_EQ(std::ranges::count(scenario["not_checked"], Json(stage)), 0) << scenario["name"];
    }
    if (scenario.contains("gate")) timed.push_back(scenario["name"]);
  }
  EXPECT_EQ(ending.json["scenarios"].size(),
            scenarios_in(Path(TWINSTEP_SOURCE_DIR) / "scenarios/regression").size());
  EXPECT_THAT(timed, ElementsAre("timed-gpt2-offload", "timed-llama"));
}

TEST(Gate, RefusesBadUsage) {
  for (const Words& words : std::vector<Words>{
           {"gate"},
           {"gate", "--base-command", "true"},
           {"gate", "--base-command", "true", "--head-command", ""},
           {"gate", "--base-command", "", "--head-command", "true"},
           {"gate", "--base-command", "true", "--head-command", "true", "--budget", ""},
           {"gate", "--base", "HEAD", "--head-command", "true"},
           {"gate", "--base", "no-such-revision"},
           {"gate", "--base-program", "/bin/true"}}) {
    EXPECT_EQ(run_program(words).exit_code, 2) << words.back();
  }
  for (const char* share : {"5", "-1%", "nan%", "%", "5%%"}) {
    EXPECT_EQ(gate_commands("true", "true", {"--max-slowdown", share}).exit_code, 2) << share;
  }
}

TEST(Gate, ScenariosThatWereAllSkippedDoNotPassAStrictGate) {
  const Scratch scratch;
  scratch.write("gpu.toml", "device = \"cuda\"");
  const Words words{"gate", scratch.path(), "--base-program", TWINSTEP_PROGRAM, "--strict"};
  EXPECT_EQ(run_program(words, {"env", "CUDA_VISIBLE_DEVICES="}).exit_code, 3);
}

TEST(Gate, AWrongResultFailsWithoutTiming) {
  const Scratch scratch;
  const Ending ending = run_program({"gate", write_small_scenario(scratch), "--base-program",
                                     TWINSTEP_PROGRAM, "--set", "fault=missing-division"});
  EXPECT_EQ(ending.exit_code, 1) << ending.err;
  EXPECT_EQ(ending.scenario()["first_divergence"]["step"], 1);
  EXPECT_FALSE(ending.scenario().contains("gate"));
}

TEST(LongGate, ABaseThatClaimsMicrosecondsMakesHeadSlowerAndChangesAreListed) {
  const Scratch scratch;
  const Path base = disguised(scratch, R"(case "$1" in
  run) exec "$real" "$@" --set recompute=true ;;
  --serve-steps) "$real" "$@" | sed -u 's/"seconds":[^,]*/"seconds":1e-6/'; exit ;;
esac)");
  const Ending ending = run_program({"gate", write_small_scenario(scratch), "--base-program", base,
                                     "--set", "batch.documents=100"});
  EXPECT_EQ(ending.exit_code, 3) << ending.out << ending.err;
  EXPECT_EQ(ending.json["answer"], "slower");
  EXPECT_EQ(ending.scenario()["gate"]["changes"][0]["name"], "executed FLOPs");
  EXPECT_THAT(ending.out, AllOf(HasSubstr("executed FLOPs: "), Not(HasSubstr("needed FLOPs"))));
}

TEST(Gate, ABaseThatServesNoStepsIsRefused) {
  const Scratch scratch;
  const Path base = disguised(scratch, R"([ "$1" != --serve-steps ] || exit 2)");
  const Ending ending =
      run_program({"gate", write_small_scenario(scratch), "--base-program", base});
  EXPECT_EQ(ending.exit_code, 2) << ending.out << ending.err;
  EXPECT_THAT(ending.err, HasSubstr("cannot take single steps"));
}

TEST(Gate, ABaseThatRefusesOrFailsTheScenarioDoesNotBlockTheChange) {
  const Scratch scratch;
  for (const auto& [setting, reason] : {std::pair{"new_key=1", "base cannot run it"},
                                        {"fault=missing-division", "base gets it wrong"}}) {
    const Path base =
        disguised(scratch, fmt::format(R"([ "$1" != run ] || set -- "$@" --set {})", setting));
    const Ending ending =
        run_program({"gate", write_small_scenario(scratch), "--base-program", base});
    EXPECT_EQ(ending.exit_code, 0);
    EXPECT_THAT(ending.out, AllOf(HasSubstr("inconclusive"), HasSubstr(reason)));
  }
}

}  // namespace
}  // namespace twinstep

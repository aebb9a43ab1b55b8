#include "harness/testing/program.h"
#include "optimized/backend/cuda/cuda.h"

namespace twinstep {
namespace {

using namespace testing;

class Run : public ::testing::Test {
 protected:
  Ending run(const Words& settings, const std::string& more_tables = "") const {
    return run_program(with_settings(
        {"run", write_small_scenario(scratch, more_tables), "--min-time", "0"}, settings));
  }

  Scratch scratch;
};

TEST_F(Run, TheQuickSetPasses) {
  const Ending ending = run_program({"run", "--min-time", "0"});
  EXPECT_EQ(ending.exit_code, 0) << ending.out << ending.err;
  EXPECT_THAT(ending.out, HasSubstr("4 passed, 0 failed"));
}

TEST_F(Run, StepsWithoutAnyTargetAreRefusedWithTheCause) {
  const std::string path = "data.path=" + scratch
                                              .write("d.jsonl", R"(
      {"input_ids": [1, 2, 3], "labels": [1, -100, -100]}
      {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]})")
                                              .string();
  for (const auto& [settings, cause] : std::vector<std::pair<Words, std::string>>{
           {{path, "data.limit=1"}, "every token after a document's first is masked"},
           {{path, "data.max_length=2"}, "all 1 are lost in cutting records to 2 tokens"},
           {{path, "batch.documents=1", "steps=1"}, "documents that steps = 1 would take"},
           {{"data.masking=all"}, "data.masking is \"all\""},
           {{"data.max_length=1"}, "data.max_length is 1"}}) {
    const Ending refused = run(settings);
    EXPECT_EQ(refused.exit_code, 2) << cause;
    EXPECT_THAT(refused.err, HasSubstr(cause));
  }
  const Ending late = run({path, "batch.documents=1", "steps=2", "timed=false"});
  ASSERT_EQ(late.exit_code, 0) << late.out << late.err;
  EXPECT_EQ(late.scenario()["counts"]["targets"], 1);
}

using LongRun = Run;

TEST_F(LongRun, TheScriptedScenariosPass) {
  const Ending ending =
      run_program({"run", Path(TWINSTEP_SOURCE_DIR) / "scenarios/events", "--min-time", "0"});
  ASSERT_EQ(ending.exit_code, 0) << ending.out << ending.err;
  for (const Json& scenario : ending.json["scenarios"]) {
    EXPECT_EQ(scenario["counts"]["steps"], scenario["scenario"]["steps"]);
    EXPECT_EQ(scenario["steps"].size(), scenario["scenario"]["steps"]);
  }
}

TEST_F(Run, WritesTheContractsResultAndRepeatsBitForBit) {
  const Words settings{"zero.ranks=2", "zero.stage=2", "zero.offload=true",
                       "optimizer.betas=[0.9,0.95]"};
  const Ending first = run(settings);
  ASSERT_EQ(first.exit_code, 0) << first.out << first.err;
  const Json& result = first.scenario();
  EXPECT_EQ(first.json["format"], "twinstep-result/1");
  EXPECT_EQ(result["name"], "small");
  EXPECT_TRUE(result["first_divergence"].is_null());
  EXPECT_EQ(result["counts"]["documents"], 20);
  EXPECT_EQ(result["flops"].size(), 5);
  EXPECT_EQ(result["memory"]["state_bytes_per_rank"].size(), 2);
  EXPECT_EQ(result["execution"]["offload_copies"], "host to host");
  EXPECT_EQ(result["scenario"]["optimizer"]["betas"][1], 0.95);
  EXPECT_LE(result["speed"]["low"], result["speed"]["speedup"]);
  EXPECT_LE(result["speed"]["speedup"], result["speed"]["high"]);
  EXPECT_NEAR(result["reference"]["losses"].back(), result["final_loss"], 1e-4);

  EXPECT_EQ(run(settings).scenario()["weights_sha256"], result["weights_sha256"]);
  Words reseeded = settings;
  reseeded.emplace_back("seed=2");
  EXPECT_NE(run(reseeded).scenario()["weights_sha256"], result["weights_sha256"]);
}

TEST_F(Run, KillsAndRestartsEndOnTheWeightsOfAnUnbrokenRun) {
  const Words settings{"zero.ranks=2", "zero.stage=3", "steps=5", "checkpoint.every=2",
                       "data.shuffle=true"};
  const Ending scripted = run(settings,
                              "[[events]]\nafter_step = 1\ndo = 'kill'\nrank = 1\n"
                              "[[events]]\nafter_step = 3\ndo = 'kill'\n"
                              "[[events]]\nafter_step = 4\ndo = 'restart'\n");
  ASSERT_EQ(scripted.exit_code, 0) << scripted.out << scripted.err;
  const Ending unbroken = run(settings);
  for (const char* key : {"weights_sha256", "counts", "flops"})
    EXPECT_EQ(scripted.scenario()[key], unbroken.scenario()[key]);
}

// The one way to make the two runs differ from outside: change the data between them.
TEST_F(Run, ATimedRunThatEndsOnOtherWeightsIsADisagreement) {
  const Path data =
      scratch.write("d.jsonl", "{\"input_ids\": [1, 2, 3]}\n{\"input_ids\": [4, 5, 6]}\n");
  RunningProgram program(with_settings({"run", write_small_scenario(scratch), "--min-time", "50"},
                                       {"data.path=" + data.string()}));
  ASSERT_TRUE(eventually([&] { return program.err_so_far().find("timing") != std::string::npos; }));
  std::fstream(data, std::ios::in | std::ios::out).seekp(15).put('7');
  const Ending ending = program.wait();
  ASSERT_EQ(ending.exit_code, 1) << ending.out << ending.err;
  EXPECT_EQ(ending.scenario()["first_divergence"]["quantity"], "weights of the timed run");
}

TEST_F(Run, AnImpossibleSpeedupIsExitThree) {
  const Ending ending = run({"expect.min_speedup=1e20"});
  EXPECT_EQ(ending.exit_code, 3);
  EXPECT_THAT(ending.out,
              AllOf(HasSubstr("too slow"), HasSubstr("small.toml --set expect.min_speedup=1e20")));
}

TEST_F(Run, BadInputAnywhereStopsEverythingWithOneMessage) {
  write_small_scenario(scratch);
  scratch.write("z.toml", "data.path = 'z.jsonl'");
  scratch.write("z.jsonl", "{\"text\": \"a\"}\n{\"txet\": \"b\"}\n");
  const Ending ending = run_program({"run", scratch.path()});
  EXPECT_EQ(ending.exit_code, 2);
  EXPECT_THAT(ending.err, ::testing::MatchesRegex("twinstep: [^\n]*z.jsonl:2: [^\n]*txet[^\n]*\n"));
  EXPECT_EQ(ending.json["verdict"], "error");
  EXPECT_EQ(run_program({"run", "--frobnicate"}).exit_code, 2);
}

TEST_F(Run, AModelThatCannotFitIsRefusedWithTheEstimate) {
  const Ending ending = run({"model.hidden_size=1048576"});
  EXPECT_EQ(ending.exit_code, 4);
  EXPECT_THAT(ending.out, HasSubstr("needs about"));
}

TEST_F(Run, AsksOpenMpForNoMoreThreadsThanItsLimit) {
  const Ending ending =
      run_program({"run", Path(TWINSTEP_SOURCE_DIR) / "scenarios/quick/llama-packed.toml", "--set",
                   "precision=bf16", "--set", "threads=2", "--set", "timed=false"},
                  {"env", "OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true"});
  EXPECT_EQ(ending.exit_code, 0) << ending.out;
  EXPECT_EQ(ending.scenario()["execution"]["threads_per_rank"], 1);
}

TEST_F(Run, TheEmulatedDeviceIsNamedAsSuchAndNeverTimed) {
  const Ending ending = run({"device=emulated", "expect.min_speedup=2"});
  EXPECT_EQ(ending.exit_code, 0) << ending.out;
  EXPECT_EQ(ending.scenario()["execution"]["device"], "CUDA kernels emulated on the host");
  EXPECT_FALSE(ending.scenario().contains("speed") && !ending.scenario()["speed"].is_null());
  EXPECT_THAT(ending.out, HasSubstr("expect.min_speedup is not checked"));
  const Path scenario = Path(TWINSTEP_SOURCE_DIR) / "scenarios/regression/emulated-gpt2.toml";
  EXPECT_EQ(run_program({"bench", scenario}).exit_code, 2);
}

TEST_F(Run, CudaWithoutAGpuIsAnErrorByNameAndSkippedInAFolder) {
  if (!optimized::find_cuda_devices().names.empty()) GTEST_SKIP() << "there is a GPU";
  const Ending named = run({"device=cuda"});
  EXPECT_EQ(named.exit_code, 4);
  EXPECT_EQ(named.scenario()["verdict"], "error");
  const Ending in_folder = run_program({"run", scratch.path(), "--set", "device=cuda"});
  EXPECT_EQ(in_folder.exit_code, 0);
  EXPECT_EQ(in_folder.json["verdict"], "skipped");
}

TEST_F(Run, ARequiredStageThatCouldNotHaveFailedIsIncomplete) {
  Words words{"run", write_small_scenario(scratch), "--min-time", "0", "--set", "optimizer.lr=0"};
  const Ending unrequired = run_program(words);
  EXPECT_EQ(unrequired.exit_code, 0);
  EXPECT_THAT(unrequired.out.substr(0, unrequired.out.find('\n')),
              HasSubstr("any error in the update"));

  words.insert(words.begin() + 1, {"--require", "gradient,update"});
  const Ending required = run_program(words);
  EXPECT_EQ(required.exit_code, 5);
  EXPECT_EQ(required.json["verdict"], "incomplete");
  EXPECT_THAT(required.scenario()["reason"].get<std::string>(), HasSubstr("a rate of 0"));
  EXPECT_EQ(required.scenario()["oracle"]["model"], "reference");
  EXPECT_EQ(required.scenario()["warnings"], Json::array());
}

}  // namespace
}  // namespace twinstep

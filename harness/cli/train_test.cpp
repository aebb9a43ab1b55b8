#include "harness/io/sha256.h"
#include "harness/testing/program.h"

#include <csignal>
#include <cstring>
#include <thread>

namespace twinstep {
namespace {

using namespace testing;
namespace fs = std::filesystem;

class Train : public ::testing::Test {
 protected:
  Words command(const Words& more = {}, const std::string& folder = "out") const {
    return with_settings(
        with_settings({"train", scenario, "--out", scratch.path() / folder, "--peak-tflops", "1"},
                      settings),
        more);
  }

  int64_t logged_steps() const {
    std::ifstream log(out / "log.jsonl");
    return std::count(std::istreambuf_iterator<char>(log), {}, '\n');
  }
  bool reaches_step(int64_t step) const {
    return eventually([&] { return logged_steps() >= step; });
  }

  // The log without its timings.
  static std::vector<Json> log_of(const Path& folder) {
    std::istringstream text(read_text(folder / "log.jsonl"));
    std::vector<Json> lines;
    for (std::string line; std::getline(text, line);) {
      const Json json = Json::parse(line);
      lines.push_back(
          {json["step"], json["loss"], json["flops"], json["tokens"], json["loss_scale"]});
    }
    return lines;
  }

  void expect_same_as_unbroken(const Ending& resumed, const Words& more = {}) const {
    ASSERT_EQ(resumed.exit_code, 0) << resumed.err;
    Words unsaved = more;
    unsaved.emplace_back("checkpoint.every=1000000");
    const Ending unbroken = run_program(command(unsaved, "unbroken"));
    for (const char* key : {"weights_sha256", "counts", "flops", "final_loss"}) {
      EXPECT_EQ(resumed.scenario().at(key), unbroken.scenario().at(key)) << key;
    }
    EXPECT_EQ(log_of(out), log_of(scratch.path() / "unbroken"));
  }

  // Releases up to 0.3.0 wrote the same checkpoints, but for `data.reading`.
  void backdate_checkpoints() const {
    for (const Path& folder : fs::directory_iterator(out)) {
      const Path file = folder / "checkpoint.json";
      if (!fs::exists(file)) continue;
      Json manifest = Json::parse(read_text(file));
      manifest["identity"]["data"].erase("reading");
      manifest.erase("sha256");
      const std::string checksum = Sha256().add(to_text(manifest)).finish();
      manifest["sha256"] = checksum;
      write_atomically(file, {to_text(manifest)});
    }
  }

  Scratch scratch;
  Path scenario = write_small_scenario(
      scratch, "[data]\nlimit = 23\nshuffle = true\n[zero]\nranks = 2\nstage = 2\noffload = true");
  Path out = scratch.path() / "out";
  Words settings{"precision=fp16", "loss.growth_interval=3", "optimizer.lr=0.02"};
};

TEST_F(Train, AnOldRunGoesOnUnderTodaysReadingAndThenKeepsToIt) {
  scratch.write("d.jsonl", R"({"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 0, 1]})");
  scenario = write_small_scenario(scratch, "[data]\npath = 'd.jsonl'");
  const std::string as_then = "data.ignore_fields=['completion_mask']";
  ASSERT_EQ(run_program(command({"steps=1", as_then})).exit_code, 0);
  EXPECT_THAT(run_program(command({"steps=2"})).err, HasSubstr("The documents differ"));

  backdate_checkpoints();
  EXPECT_THAT(run_program(command({"steps=2", "optimizer.lr=1"})).err,
              AllOf(HasSubstr("optimizer.lr is 0.02 there"), Not(HasSubstr("read today"))));
  EXPECT_THAT(run_program(command({"steps=1", as_then})).err,
              AllOf(HasSubstr("resumed from step 1"), Not(HasSubstr("read today"))));
  const Ending resumed = run_program(command({"steps=2"}));
  ASSERT_EQ(resumed.exit_code, 0) << resumed.err;
  EXPECT_THAT(resumed.err, HasSubstr("on the data as it is read today"));
  EXPECT_EQ(resumed.scenario()["resumed_from_step"], 1);
  EXPECT_EQ(resumed.scenario()["counts"]["targets"], 3 + 1);

  EXPECT_THAT(run_program(command({"steps=3", as_then})).err, HasSubstr("The documents differ"));
}

TEST_F(Train, AnOldRunOnSeededDocumentsGoesOnOnlyIfTheyWereCutToMistralsWindow) {
  scenario = scratch.write(
      "m.toml",
      "data.limit = 20\n[model]\nvocab_size = 50\nhidden_size = 16\nintermediate_size = 8\n"
      "num_hidden_layers = 1\nnum_attention_heads = 2\nnum_key_value_heads = 1\nmodel_type = "
      "'mistral'\nsliding_window = 8");
  ASSERT_EQ(run_program(command({"steps=1", "data.max_length=8"})).exit_code, 0);
  backdate_checkpoints();
  const Path file = scratch.write("d.jsonl", R"({"input_ids": [5, 6]})");
  for (const std::string& change : Words{"data.limit=21", "data.path=" + file.string()}) {
    EXPECT_THAT(run_program(command({change})).err, HasSubstr("The documents differ")) << change;
  }
  const Ending resumed = run_program(command({"steps=2"}));
  ASSERT_EQ(resumed.exit_code, 0) << resumed.err;
  EXPECT_EQ(resumed.scenario()["scenario"]["data"]["max_length"], 1024);
  EXPECT_THAT(resumed.err, HasSubstr("on the data as it is read today"));
}

TEST_F(Train, DataWithoutATargetIsRefusedAndNothingIsWritten) {
  scratch.write("d.jsonl", R"({"input_ids": [5, 6], "labels": [-100, -100]})");
  scenario = write_small_scenario(scratch, "[data]\npath = 'd.jsonl'");
  const Ending refused = run_program(command());
  EXPECT_EQ(refused.exit_code, 2);
  EXPECT_THAT(refused.err, AllOf(HasSubstr("no target at all"), HasSubstr("d.jsonl")));
  EXPECT_FALSE(fs::exists(out));
}

TEST_F(Train, LearnsAndLeavesALogAndAModel) {
  const Ending ending = run_program(command({"steps=60"}));
  ASSERT_EQ(ending.exit_code, 0) << ending.err;
  EXPECT_THAT(ending.err,
              ::testing::ContainsRegex("step 60 of 60 +loss .* tokens/s .* TFLOP/s +utilisation"));
  const std::vector<Json> log = log_of(out);
  ASSERT_EQ(log.size(), 60);
  EXPECT_LT(log.back()[1].get<double>(), log.front()[1].get<double>() - 0.3);
  EXPECT_EQ(log.back()[2], ending.scenario()["flops"]);

  // A rate of zero keeps the weights that it loads.
  const Ending reloaded =
      run_program(command({"model.path=" + out.string(), "optimizer.lr=0"}, "again"));
  EXPECT_EQ(reloaded.scenario()["weights_sha256"], ending.scenario()["weights_sha256"]);
}

using LongTrain = Train;

TEST_F(LongTrain, KilledAtTwentyRandomMomentsItEndsAsAnUnbrokenRun) {
  settings.emplace_back("checkpoint.every=1");
  std::mt19937_64 random(1);
  for (int kill = 0; kill < 20; ++kill) {
    const int64_t before = logged_steps();
    RunningProgram program(command({"steps=1000000"}));
    if (kill % 5 != 4) {  // else while it starts and reads its checkpoint
      ASSERT_TRUE(reaches_step(before + 1));
    }
    if (kill % 2 == 0 && kill % 5 != 4) {
      ASSERT_TRUE(eventually([&] { return fs::exists(out / "checkpoint.partial"); }));
    }
    std::this_thread::sleep_for(
        std::chrono::microseconds(pick(random, 0, kill % 5 == 4 ? 900'000 : 8'000)));
    ::kill(program.pid(), SIGKILL);
    ASSERT_EQ(program.wait().exit_code, 128 + SIGKILL);
  }
  const Words to_the_end{fmt::format("steps={}", logged_steps() + 3)};
  expect_same_as_unbroken(run_program(command(to_the_end)), to_the_end);
}

TEST_F(Train, ASignalToTheGroupOrToAnyOneProcessSavesAndStops) {
  enum class To : uint8_t { group, parent, rank };
  for (const auto& [signal, to] : {std::pair{SIGINT, To::group},
                                   {SIGTERM, To::group},
                                   {SIGHUP, To::group},
                                   {SIGTERM, To::parent},
                                   {SIGTERM, To::rank}}) {
    const int64_t before = logged_steps();
    RunningProgram program(command({"steps=1000000"}));
    ASSERT_TRUE(reaches_step(before + 2));
    kill(to == To::rank ? program.children().at(1) : program.pid() * (to == To::group ? -1 : 1),
         signal);
    const Ending stopped = program.wait();
    ASSERT_EQ(stopped.exit_code, 0) << strsignal(signal) << stopped.err;
    EXPECT_EQ(stopped.scenario()["finished"], false);
    EXPECT_EQ(stopped.scenario()["resumed_from_step"], before);
    EXPECT_FALSE(fs::exists(out / "model.safetensors"));
  }
  const Words to_the_end{fmt::format("steps={}", logged_steps() + 2)};
  expect_same_as_unbroken(run_program(command(to_the_end)), to_the_end);
}

TEST_F(Train, ClosedOutputsLoseNoTraining) {
  int steps = 0;
  for (const char* line : {R"("$@" 2>&1 | true)", R"("$@" >&- 2>&- <&-)", R"("$@" &>/dev/full)"}) {
    const Words more{fmt::format("steps={}", steps += 2)};
    const Ending ending = run_program(command(more), {"bash", "-o", "pipefail", "-c", line, "-"});
    EXPECT_EQ(ending.exit_code, 4) << line;
    EXPECT_EQ(ending.scenario()["finished"], true) << line;
    EXPECT_EQ(log_of(out).size(), steps) << line;
  }
}

TEST_F(Train, ADamagedCheckpointIsNamedAndTheOneBeforeIsUsed) {
  ASSERT_EQ(run_program(command({"checkpoint.every=2"})).exit_code, 0);
  fs::resize_file(out / "checkpoint-0000000004/state-0001.safetensors", 100);
  const Ending resumed = run_program(command({"steps=6"}));
  EXPECT_THAT(resumed.err, AllOf(HasSubstr("checkpoint-0000000004 is damaged"),
                                 HasSubstr("resumed from step 2")));
  expect_same_as_unbroken(resumed, {"steps=6"});
}

// A limit on file sizes fails writes as a full disk does, and needs no privileges.
TEST_F(Train, AFullDiskLosesNoEarlierCheckpoint) {
  ASSERT_EQ(run_program(command()).exit_code, 0);
  const Ending full = run_program(command({"steps=6"}), {"prlimit", "--fsize=20000"});
  EXPECT_EQ(full.exit_code, 4);
  EXPECT_THAT(full.err, HasSubstr("step 6 could not be saved"));
  const Ending resumed = run_program(command({"steps=6"}));
  EXPECT_EQ(resumed.scenario()["resumed_from_step"], 4);
  expect_same_as_unbroken(resumed, {"steps=6"});
}

TEST_F(Train, RefusesAnotherScenariosFolderAndChangesNothing) {
  ASSERT_EQ(run_program(command()).exit_code, 0);
  const std::string log = read_text(out / "log.jsonl");
  for (const std::string change : {"seed=2", "data.limit=22", "optimizer.clip_norm=1",
                                   "optimizer.no_decay=['*']", "model.num_hidden_layers=1"}) {
    const Ending refused = run_program(command({change}));
    EXPECT_EQ(refused.exit_code, 2) << change;
    EXPECT_THAT(refused.err, HasSubstr("another scenario's checkpoint")) << change;
  }
  EXPECT_THAT(run_program(command({"batch.micro_batch_tokens=64"})).err,
              HasSubstr("data.max_length follows batch.micro_batch_tokens; here it is 64"));
  EXPECT_THAT(run_program(command({"steps=2"})).err, HasSubstr("past steps = 2"));
  EXPECT_EQ(read_text(out / "log.jsonl"), log);
  EXPECT_EQ(run_program(command({"steps=5", "zero.ranks=3", "zero.stage=3", "zero.offload=false",
                                 "batch.micro_batch_tokens=64", "data.max_length=48"}))
                .scenario()["resumed_from_step"],
            4);
}

TEST_F(Train, RefusesAFolderThatIsInUseOrHoldsSomeoneElsesModel) {
  scratch.write("theirs/model.safetensors", "precious");
  EXPECT_THAT(run_program(command({}, "theirs")).err, HasSubstr("would overwrite it"));
  const RunningProgram first(command({"steps=1000000"}));
  ASSERT_TRUE(reaches_step(1));
  EXPECT_THAT(run_program(command()).err, HasSubstr("another run is training there"));
}

TEST_F(Train, StopsAtAGradientThatIsNotFiniteWithoutSavingIt) {
  const Ending ending = run_program(
      command({"precision=fp32", "optimizer.lr=1e30", "checkpoint.every=1", "steps=9"}));
  EXPECT_EQ(ending.exit_code, 4);
  EXPECT_THAT(ending.err, HasSubstr("is not finite"));
  EXPECT_FALSE(fs::exists(out / fmt::format("checkpoint-{:010}", logged_steps())));
}

}  // namespace
}  // namespace twinstep

#include "harness/testing/program.h"

#include <csignal>
#include <set>

namespace twinstep {
namespace {

using namespace twinstep::testing;

Ending bench(const Path& scenario, Words more) {
  more.insert(more.begin(), {"bench", scenario, "--rounds", "2"});
  return run_program(more);
}

Words field_of(const Json& trainers, const char* field) {
  Words values;
  for (const Json& trainer : trainers) values.push_back(trainer.at(field));
  return values;
}

TEST(LongBench, ClimbsALadderWhoseRungsAllTrainAlikeAndPassTheJudge) {
  const Scratch scratch;
  const Path scenario =
      write_small_scenario(scratch, "[zero]\nranks = 2\nstage = 2\noffload = true");
  const Path trace = scratch.path() / "trace.json";
  const Ending ending = bench(scenario, {"--trace", trace});
  ASSERT_EQ(ending.exit_code, 0) << ending.err;
  EXPECT_THAT(ending.scenario()["not_checked"].get<Words>(), Contains("gradient"));

  const Json& trainers = ending.scenario()["bench"]["trainers"];
  EXPECT_THAT(
      field_of(trainers, "name"),
      ElementsAre("reference", "padded rows, LibTorch calls", "+ packed sequences",
                  "+ shared prefixes", "+ fast matrix products", "+ fused kernels",
                  "+ fused optimizer", "+ 2 ranks, ZeRO-2", "+ offload", "+ overlapped update"));
  EXPECT_EQ(trainers.back()["speedup"], ending.scenario()["speed"]["speedup"]);
  for (const Json& trainer : trainers) {
    EXPECT_EQ(trainer["seconds"].size(), 2);
    // The second loss follows an update, which the warm-up must not have touched.
    EXPECT_NEAR(trainer["losses"][1], trainers[0]["losses"][1], 1e-5) << trainer["name"];
  }
  const Json& speed = ending.scenario()["speed"];
  EXPECT_FALSE(trainers[0].contains("executed_ceiling_fraction"));
  EXPECT_EQ(trainers.back().at("executed_ceiling_fraction"), speed.at("executed_ceiling_fraction"));
  EXPECT_GT(trainers[1].at("executed_ceiling_fraction"),
            trainers[1].at("ceiling_fraction"));  // padding
  for (const int rung : {1, 4, 5}) {
    const Words set = trainers[rung]["set"];
    EXPECT_EQ(run_program(with_settings({"run", scenario, "--min-time", "0"}, set)).exit_code, 0);
  }

  std::set<std::pair<int, std::string>> spans;
  const Json events = Json::parse(read_text(trace)).at("traceEvents");
  for (const Json& event : events) spans.emplace(event["pid"], event["name"]);
  for (const char* name : {"forward", "attention", "add gradients", "optimizer"}) {
    EXPECT_TRUE(spans.contains({0, name}) && spans.contains({1, name})) << name;
  }
  EXPECT_TRUE(ending.scenario()["bench"]["phase_seconds"].contains("backward"));
}

TEST(Bench, WarmingUpLeavesTheRunAsItWas) {
  const Scratch scratch;
  const Path scenario = write_small_scenario(scratch);
  const Json timed = bench(scenario, {"--no-ladder", "--no-reference"}).scenario();
  EXPECT_FALSE(timed["speed"].contains("speedup"));
  const Json judged =
      run_program({"run", scenario, "--min-time", "0", "--set", "steps=2"}).scenario();
  for (const char* field : {"counts", "flops", "final_loss"})
    EXPECT_EQ(timed[field], judged[field]);
}

TEST(Bench, TimesVariantsByTheirOwnWorkAndPeersByTheScenarios) {
  const Scratch scratch;
  const Path heard = scratch.path() / "heard";
  const std::string peer = fmt::format(
      R"(mine=while read -r line; do echo "$line" >> '{}'; echo '{{"loss": 7, "peak_resident_bytes": 9}}'; done)",
      heard.string());
  const Ending ending =
      bench(write_small_scenario(scratch),
            {"--no-ladder", "--versus", "batch.documents=50 recompute=true", "--peer", peer});
  ASSERT_EQ(ending.exit_code, 0) << ending.err;
  const Json& trainers = ending.scenario()["bench"]["trainers"];
  ASSERT_THAT(field_of(trainers, "kind"), ElementsAre("reference", "ladder", "versus", "peer"));

  const auto tokens = [&](int i) {
    const Json& seconds = trainers[i]["seconds"];
    return trainers[i]["tokens_per_second"].get<double>() *
           (seconds[0].get<double>() + seconds[1].get<double>());
  };
  EXPECT_GT(tokens(2), 5 * tokens(1));
  EXPECT_NEAR(tokens(3), ending.scenario()["counts"]["tokens"], 1e-6);
  EXPECT_EQ(trainers[3]["losses"], Json::array({7.0, 7.0}));
  EXPECT_EQ(trainers[3]["peak_resident_bytes"], 9);
  EXPECT_THAT(
      ending.scenario()["notices"].get<Words>(),
      ElementsAre(HasSubstr("time per needed FLOP"), HasSubstr("mine: its first loss is 7.0000")));

  std::ifstream file(heard);
  std::vector<Json> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(Json::parse(line));
  ASSERT_EQ(lines.size(), 3);
  EXPECT_EQ(lines[0]["scenario"]["model"]["hidden_size"], 16);
  EXPECT_EQ(lines[0]["documents"], lines[1]["documents"]);
  EXPECT_NE(lines[1]["documents"], lines[2]["documents"]);
  EXPECT_EQ(lines[2]["lr"], 1e-3);
}

TEST(Bench, NamesTheFastestOfSeveralPeers) {
  const Scratch scratch;
  const std::string loop = R"(while read -r line; do {} echo '{{"loss": 7}}'; done)";
  const Ending ending = bench(write_small_scenario(scratch),
                              {"--no-ladder", "--no-reference", "--peer",
                               "first=" + fmt::format(fmt::runtime(loop), "sleep 0.1;"), "--peer",
                               "second=" + fmt::format(fmt::runtime(loop), "")});
  ASSERT_EQ(ending.exit_code, 0) << ending.err;
  const Json& trainers = ending.scenario()["bench"]["trainers"];
  const Json& fastest =
      trainers[trainers[1]["tokens_per_second"] > trainers[2]["tokens_per_second"] ? 1 : 2];
  EXPECT_THAT(ending.scenario()["notices"].get<Words>(),
              ::testing::Contains(AllOf(
                  HasSubstr("the fastest of 2 peers is " + fastest["name"].get<std::string>()),
                  HasSubstr(fmt::format(
                      "is {:.2f}x [", 1 / fastest["against_scenario"]["speedup"].get<double>())))));
}

TEST(Bench, SaysWhenStepsWereSkippedOrALossWasNotFinite) {
  const Scratch scratch;
  const Ending ending = bench(
      write_small_scenario(scratch),
      with_settings(
          {"--no-ladder", "--peer", R"(lost=while read -r line; do echo '{"loss": NaN}'; done)"},
          {"precision=fp16", "loss.initial_scale=1e12"}));
  EXPECT_THAT(ending.out, AllOf(HasSubstr("optimized: 2 of 2 steps were skipped"),
                                HasSubstr("lost: a loss was not finite")));
}

TEST(Bench, KilledItLeavesNeitherItsPeerNorAnOlderResult) {
  const Scratch scratch;
  const Path pid_file = scratch.path() / "pid";
  const Path result =
      scratch.write("result.json", R"({"format": "twinstep-result/1", "verdict": "pass"})");
  const std::string peer = fmt::format(
      "busy=sleep 600 & echo $! > '{0}.new'; mv '{0}.new' '{0}'; wait", pid_file.string());
  // The shell puts a --json of its own in place of the last two words, which are RunningProgram's.
  RunningProgram program({"bench", write_small_scenario(scratch), "--no-ladder", "--peer", peer},
                         {"bash", "-c", R"(exec "${@:1:$#-2}" --json "$0")", result});
  ASSERT_TRUE(eventually([&] { return std::filesystem::exists(pid_file); }));
  const pid_t sleeper = std::stoi(read_text(pid_file));
  ASSERT_TRUE(is_running(sleeper));
  kill(program.pid(), SIGKILL);
  EXPECT_TRUE(eventually([&] { return !is_running(sleeper); }));
  EXPECT_EQ(Json::parse(read_text(result))["verdict"], "error");
}

TEST(Bench, NamesAPeerThatEndsBabblesOrHangs) {
  const Scratch scratch;
  const Path scenario = write_small_scenario(scratch, "[zero]\ntimeout_seconds = 1");
  for (const auto& [command, message] :
       {std::pair{"exit 3", "ended without an answer"},
        {"read -r line; echo loading; sleep 600", "answered \"loading\""},
        {"while read -r line; do echo {}; done", "answered {}, and a step's answer needs a loss"},
        {"sleep 600", "gave no answer within"}}) {
    const Ending ending =
        bench(scenario, {"--no-ladder", "--peer", std::string("theirs=") + command});
    EXPECT_EQ(ending.exit_code, 4);
    EXPECT_THAT(ending.err, HasSubstr(std::string("the peer theirs ") + message));
    EXPECT_EQ(ending.json["verdict"], "error");
  }
}

TEST(Bench, RefusesDocumentsTooLongForTheReferenceWithTheEstimate) {
  const Scratch scratch;
  const Ending ending =
      bench(write_small_scenario(scratch),
            with_settings({"--no-ladder"}, {"model.max_position_embeddings=500000",
                                            "batch.micro_batch_tokens=500000",
                                            "data.min_length=500000", "steps=1"}));
  EXPECT_EQ(ending.exit_code, 4);
  EXPECT_THAT(ending.err, AllOf(HasSubstr("needs about 10 TB"), HasSubstr("shorter documents")));
}

TEST(Bench, RefusesBadInputBeforeAnythingRuns) {
  const Scratch scratch;
  const Path scenario = write_small_scenario(scratch);
  for (const auto& [words, message] : std::vector<std::pair<Words, std::string>>{
           {{"--versus", "zero.rank=2"}, "zero.ranks"},
           {{"--versus", "fast"}, "--versus 'fast': write KEY=VALUE"},
           {{"--versus", ""}, "KEY=VALUE"},
           {{"--no-reference", "--set", "expect.min_speedup=2"}, "needs the reference"},
           {{"--peer", "python train.py"}, "NAME=COMMAND"},
           {{"--trace", scenario}, "an input of this command"},
           {{"--trace", scratch.path() / "no" / "trace.json"}, "a folder that exists"}}) {
    const Ending ending = bench(scenario, words);
    EXPECT_EQ(ending.exit_code, 2) << words[1];
    EXPECT_THAT(ending.err, AllOf(HasSubstr(message), Not(HasSubstr("warming up"))));
  }
}

}  // namespace
}  // namespace twinstep

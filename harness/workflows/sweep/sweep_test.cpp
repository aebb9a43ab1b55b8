#include "harness/input/scenario/scenario.h"
#include "harness/input/scenario/toml_settings.h"
#include "harness/testing/program.h"
#include "harness/workflows/sweep/random_scenario.h"
#include "harness/workflows/sweep/shrink.h"

namespace twinstep {
namespace {

using namespace testing;

TEST(Sweep, ItsScenariosAreValidSurviveTomlAndVaryEveryKey) {
  const Scratch scratch;
  std::map<std::string, std::set<std::string>> values;
  for (int64_t index = 0; index < 300; ++index) {
    const Json keys = random_scenario(1, index);
    ASSERT_EQ(keys, random_scenario(1, index));
    const Json resolved = scenario_json(scenario_from_json(keys, "random"));
    ASSERT_EQ(scenario_json(load_scenario(scratch.write("s.toml", to_toml(keys)))), resolved);
    const Json flat = resolved.flatten();
    for (const auto& [key, value] : flat.items()) values[key].insert(to_text(value));
  }
  std::vector<std::string> constant;
  for (const auto& [key, seen] : values) {
    const bool varies_by_absence = key.starts_with("/events") || key == "/loss/name" ||
                                   key.starts_with("/optimizer/no_decay") ||
                                   key.ends_with("use_sliding_window") ||
                                   key.find("_factor/") != std::string::npos;
    if (seen.size() == 1 && !varies_by_absence && !key.ends_with("_pdrop")) constant.push_back(key);
  }
  for (const std::string& family : trained_families()) {
    EXPECT_THAT(values["/model/model_type"], Contains(to_text(family)));
  }
  EXPECT_EQ(values["/model/rope_scaling/rope_type"].size(), 4);
  // Those of data files, and those that change no number.
  EXPECT_THAT(constant, ElementsAre("/data/completion_field", "/data/overlong",
                                    "/data/prompt_field", "/description", "/device", "/expect",
                                    "/zero/stall_seconds", "/zero/timeout_seconds"));
}

TEST(Sweep, ShrinkingKeepsWhatTheFailureNeedsAndNothingElse) {
  const Json large =
      Json::parse(R"({"steps": 9, "recompute": true, "zero": {"ranks": 7, "stage": 3},
    "optimizer": {"betas": [0.5, 0.5]}, "events": [{"do": "kill"}, {"do": "restart", "stage": 2}]})");
  const auto fails = [](const Json& keys) {
    return keys.value("/zero/ranks"_json_pointer, 1) >= 3 &&
           to_text(keys).find("restart") != std::string::npos;
  };
  EXPECT_EQ(shrink(large, fails),
            Json::parse(R"({"steps": 1, "zero": {"ranks": 3}, "events": [{"do": "restart"}]})"));
}

TEST(LongSweep, CleanScenariosRaiseNoAlarm) {
  const Scratch scratch;
  const Ending ending =
      run_program({"sweep", "--seed", "1", "--count", "40", "--out", scratch.path()});
  EXPECT_EQ(ending.exit_code, 0) << ending.out;
  EXPECT_EQ(ending.json["scenarios"].size(), 40);
  EXPECT_EQ(ending.json["sweep"]["by_precision"].size(), 3);
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path()));
}

TEST(Sweep, ItsFormerFalseAlarmsPass) {
  const Ending ending =
      run_program({"run", TWINSTEP_SOURCE_DIR "/scenarios/found", "--min-time", "0"});
  EXPECT_EQ(ending.exit_code, 0) << ending.out << ending.err;
}

TEST(LongSweep, FindsAFaultsTriggerAndWritesAScenarioThatRunRepeats) {
  const Scratch scratch;
  const Ending found = run_program(
      {"sweep", "--fault", "flops-times-world-size-on-resume", "--out", scratch.path() / "new"});
  ASSERT_EQ(found.exit_code, 1) << found.out << found.err;
  const Json& failure = found.json["scenarios"].back();
  const Path file = failure["shrunk_scenario"].get<std::string>();

  const Scenario smallest = load_scenario(file);
  ASSERT_EQ(smallest.events.size(), 1);
  EXPECT_EQ(smallest.events[0].ranks.value_or(smallest.training.zero.ranks), 2);
  EXPECT_EQ(smallest.training.steps, 2);
  EXPECT_EQ(smallest.training.batch.documents, 1);
  EXPECT_EQ(smallest.training.zero.stage, 0);

  const Ending repeated = run_program({"run", file});
  EXPECT_EQ(repeated.exit_code, 1);
  EXPECT_EQ(repeated.scenario()["first_divergence"], failure["first_divergence"]);
}

}  // namespace
}  // namespace twinstep

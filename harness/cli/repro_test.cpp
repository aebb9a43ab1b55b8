#include "harness/faults/fault.h"
#include "harness/input/scenario/scenario.h"
#include "harness/testing/program.h"

namespace twinstep {
namespace {

using namespace testing;

TEST(LongRepro, EveryBugReproducesWithItsHintAndHidesWithoutItsTrigger) {
  const Ending ending = run_program({"repro", "--all", "--no-scripts"});
  ASSERT_EQ(ending.exit_code, 0) << ending.out << ending.err;
  EXPECT_GE(ending.json["scenarios"].size(), 60);
  for (const Json& result : ending.json["scenarios"]) {
    SCOPED_TRACE(result["name"].get<std::string>());
    const Json& bug = result["bug"];
    EXPECT_EQ(result["verdict"], "pass");
    EXPECT_EQ(result["repro"]["fixed_verdict"], "pass");
    EXPECT_EQ(result["first_divergence"]["stage"], bug["stage"]);
    EXPECT_THAT(to_text(result["first_divergence"]["hint"]),
                HasSubstr(bug["says"].get<std::string>()));
    EXPECT_EQ(result["repro"]["verdict_without_trigger"],
              bug["hidden_by"].empty() ? Json() : Json("pass"));
  }
}

TEST(LongRepro, InBf16KernelsAreNamedAndTheSumIsAsSharpAsInFp32) {
  Words words{"repro", "bf16-accumulator"};
  const Json bugs = run_program({"repro", "--list"}).json["bugs"];
  for (const Json& bug : bugs) {
    if (bug["family"] == "kernels") words.push_back(bug["name"]);
  }
  const Ending ending = run_program(with_settings(words, {"precision=bf16", "steps=1"}));
  ASSERT_EQ(ending.exit_code, 0) << ending.out << ending.err;
  for (const Json& result : ending.json["scenarios"]) {
    const Json& found = result["first_divergence"];
    EXPECT_EQ(found["module"], result["bug"].value("module", Json())) << result["name"];
    if (result["name"] == "window-one-too-wide") {
      EXPECT_THAT(to_text(found["tokens"]), HasSubstr("from position 16 of a document on"));
    }
  }
  const Ending factors = run_program(with_settings({"repro", "gradient-factor", "tensor-factor"},
                                                   {"precision=bf16", "fault_size=0.001"}));
  ASSERT_EQ(factors.exit_code, 0) << factors.out;
  for (const Json& result : factors.json["scenarios"])
    EXPECT_THAT(to_text(result["first_divergence"]["hint"]),
                ::testing::ContainsRegex("1\\.00(1|09)"));
}

TEST(Repro, EveryFaultHasAScenarioAndTheOtherWayRound) {
  std::set<std::string> faults;
  for (const faults::Fault& fault : faults::all_faults())
    EXPECT_TRUE(faults.emplace(fault.name).second);
  std::set<std::string> listed;
  const Ending ending = run_program({"repro", "--list"});
  for (const auto& [kind, entries] : ending.json.items()) {
    for (const Json& entry : entries) {
      EXPECT_THAT(ending.out, HasSubstr(entry["name"].get<std::string>() + "\n"));
      if (!entry.contains("not_applicable") && !entry.contains("script"))
        listed.insert(entry["name"]);
    }
  }
  EXPECT_EQ(listed, faults);
}

TEST(Repro, TheCatalogueHasEveryReportOfTheListWithItsSource) {
  TWINSTEP_NEEDS_SHARED();
  const std::string list = read_text(shared_folder() / "bugs.tsv");
  const Json bugs = run_program({"repro", "--list"}).json["bugs"];
  int found = 0;
  for (const Json& bug : bugs) {
    const std::string row =
        fmt::format("\t{}\t{}\t", bug["name"].get<std::string>(), bug["source"].get<std::string>());
    found += list.find(row) != std::string::npos ? 1 : 0;
  }
  EXPECT_EQ(found, std::ranges::count(list, '\n') - 1);
}

TEST(Repro, SaysWhenASymptomIsImitated) {
  const Ending ending = run_program({"repro", "cpu-norm-handed-to-nccl", "missing-division"});
  EXPECT_EQ(ending.json["scenarios"][0]["bug"]["imitated"], true);
  EXPECT_THAT(ending.out, AllOf(HasSubstr("Imitated: "),
                                ::testing::ContainsRegex("cpu-norm-handed-to-nccl +imitated"),
                                HasSubstr("1 reproduced, 0 not, 1 imitated")));
}

TEST(Repro, ShowsBothLossCurves) {
  const Ending ending = run_program({"repro", "missing-division"});
  const Json& repro = ending.scenario()["repro"];
  ASSERT_EQ(repro["broken_losses"].size(), 8);
  EXPECT_LT(repro["broken_losses"][7], repro["broken_losses"][0]);
  EXPECT_LT(repro["loss_gap"], 0.001);
  EXPECT_THAT(ending.out,
              AllOf(HasSubstr("broken loss"), HasSubstr("the loss curve moved by at most")));
}

TEST(Repro, FailsIfTheBugHidesOrShowsElsewhere) {
  for (const auto& [setting, reason] : std::map<std::string, std::string>{
           {"batch.documents=1", "was not caught"},
           {"bug.step=2", "should at step 2"},
           {"fault=decay-on-norms-and-biases", "was not caught"},
           {"fault=update-factor", "shows at step 1, stage update"}}) {
    const Ending ending = run_program({"repro", "missing-division", "--set", setting});
    EXPECT_EQ(ending.exit_code, 1) << setting;
    EXPECT_THAT(ending.scenario()["reason"].get<std::string>(), HasSubstr(reason));
  }
  EXPECT_EQ(run_program({"repro", "cpu-norm-handed-to-nccl", "--set", "bug.says=hang"}).exit_code,
            1);
}

TEST(LongRepro, ATwoPercentErrorOfScaleIsCaughtInBf16OnEverySeed) {
  const Ending ending =
      run_program({"repro", "gradient-factor", "--seeds", "20", "--set", "precision=bf16"});
  EXPECT_EQ(ending.exit_code, 0) << ending.out;
  EXPECT_EQ(ending.scenario()["repro"]["caught"], 20);
}

TEST(Repro, BadNamesGetASuggestion) {
  for (const Words& words : std::vector<Words>{{"repro", "mising-division"},
                                               {"repro", "missing"},
                                               {"sweep", "--fault", "missing_division"},
                                               {"run", "--set", "fault=Missing-Divison"}}) {
    const Ending ending = run_program(words);
    EXPECT_EQ(ending.exit_code, 2);
    EXPECT_THAT(ending.err, HasSubstr("did you mean missing-division?"));
  }
  EXPECT_EQ(run_program({"repro"}).exit_code, 2);
  EXPECT_EQ(run_program({"repro", "--all", "--set", "stepz=2"}).exit_code, 2);
}

}  // namespace
}  // namespace twinstep

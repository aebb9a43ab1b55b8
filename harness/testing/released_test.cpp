// What each release stored (ci/keep-samples) opens, whole, in this version.

#include "harness/testing/program.h"

namespace twinstep {
namespace {

using namespace testing;
namespace fs = std::filesystem;

std::vector<Path> releases_with(const char* sample) {
  std::vector<Path> folders;
  for (const Path& each : fs::directory_iterator(TWINSTEP_SOURCE_DIR "/harness/testing/released")) {
    if (fs::exists(each / sample)) folders.push_back(each);
  }
  EXPECT_THAT(folders, Not(IsEmpty()));
  return folders;
}

Json stored_result(const Path& release) {
  return Json::parse(read_text(release / "result.json")).at("scenarios").at(0);
}

void expect_the_same_training(const Json& now, const Json& then) {
  EXPECT_EQ(now["counts"], then["counts"]);
  EXPECT_EQ(now["flops"]["needed"], then["flops"]["needed"]);
  EXPECT_NEAR(now["final_loss"].get<double>(), then["final_loss"].get<double>(), 1e-4);
}

TEST(Released, ScenariosMeanWhatTheyDidAndResultsKeepTheirFields) {
  for (const Path& release : releases_with("scenario.toml")) {
    const Ending now = run_program({"run", release / "scenario.toml", "--min-time", "0"});
    ASSERT_EQ(now.exit_code, 0) << release << now.out << now.err;
    const Json then = stored_result(release);
    expect_the_same_training(now.scenario(), then);
    Json resolved = now.scenario()["scenario"];
    resolved.update(then["scenario"], /*merge_objects=*/true);
    EXPECT_EQ(resolved, now.scenario()["scenario"]);
    for (const auto& field : then.items()) {
      EXPECT_TRUE(now.scenario().contains(field.key())) << field.key();
    }
  }
}

TEST(Released, CheckpointsResumeToWhereTheirRunEnded) {
  for (const Path& release : releases_with("run")) {
    const Scratch scratch;
    fs::copy(release / "run", scratch.path(), fs::copy_options::recursive);
    const Ending now = run_program({"train", release / "scenario.toml", "--out", scratch.path()});
    ASSERT_EQ(now.exit_code, 0) << release << now.err;
    EXPECT_EQ(now.scenario()["resumed_from_step"], 2);
    expect_the_same_training(now.scenario(), stored_result(release));
  }
}

TEST(Released, TracesPass) {
  for (const Path& release : releases_with("trace")) {
    const Ending now = run_program({"check", release / "trace"});
    ASSERT_EQ(now.exit_code, 0) << release << now.out << now.err;
    EXPECT_EQ(now.scenario()["counts"]["steps"], 2);
    EXPECT_THAT(now.scenario()["not_checked"], Not(Contains("gradient")));
  }
}

}  // namespace
}  // namespace twinstep

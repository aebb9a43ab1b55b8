#include "harness/testing/program.h"

namespace twinstep {
namespace {

using namespace testing;

TEST(Outputs, NeverReplaceAFileThatTheCommandReads) {
  const Scratch scratch;
  const Path data = scratch.write("data.jsonl", R"({"text": "some words"})");
  const Path scenario = write_small_scenario(scratch, "[data]\npath = \"data.jsonl\"");
  const Path trace = scratch.path() / "trace";
  std::filesystem::copy(TWINSTEP_SOURCE_DIR "/harness/testing/released/0.2.0/trace", trace);
  for (const Words& words :
       std::vector<Words>{{"run", scratch.path(), "--junit", scenario},
                          {"run", scenario, "--min-time", "0", "--markdown", data},
                          {"check", trace, "--junit", trace / "step-000002.json"}}) {
    const std::string before = read_text(words.back());
    const Ending ending = run_program(words);
    EXPECT_EQ(ending.exit_code, 2) << words.back();
    EXPECT_THAT(ending.err, HasSubstr("an input of this command"));
    EXPECT_EQ(read_text(words.back()), before);
  }
}

TEST(Outputs, AUsageErrorVoidsAnEarlierPassAndNoOtherFile) {
  const Scratch scratch;
  const Path junit = scratch.path() / "junit.xml";
  ASSERT_EQ(run_program({"run", write_small_scenario(scratch), "--min-time", "0", "--junit", junit})
                .exit_code,
            0);
  const Path notes = scratch.write("notes.md", "mine");
  EXPECT_EQ(
      run_program({"run", "--min-time", "-1", "--junit", junit, "--markdown", notes}).exit_code, 2);
  EXPECT_THAT(read_text(junit), HasSubstr("<error "));
  EXPECT_EQ(read_text(notes), "mine");
}

TEST(Outputs, TheResultOfBadInputSaysWhatMadeIt) {
  const Ending ending = run_program({"run", "--set", "optimiser.lr=1"});
  EXPECT_EQ(ending.json["verdict"], "error");
  for (const char* field : {"command", "version", "commit", "time", "libraries", "machine"}) {
    EXPECT_TRUE(ending.json.contains(field)) << field;
  }
}

TEST(Outputs, TheSetupNamesTheModelTypeAndNotItsFamily) {
  const Scratch scratch;
  const Words words{"memory", write_small_scenario(scratch), "--set", "model.model_type=qwen2",
                    "--set",  "model.num_key_value_heads=2"};
  EXPECT_THAT(run_program(words).out, HasSubstr("qwen2 fp32"));
}

}  // namespace
}  // namespace twinstep

#include "harness/cli/earlier_output.h"
#include "harness/io/process/shell.h"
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

TEST(Outputs, TheProgramAndTheLauncherSpoilAnEarlierPassFirstAndNoOtherFile) {
  const Scratch scratch;
  const std::string pass = R"({"format": "twinstep-result/1", "verdict": "pass"})";
  const std::string json = scratch.path() / "a result.json";
  const std::string notes = scratch.write("notes.md", "mine");
  const auto as_program = [](Words words) {
    std::vector<char*> argv(words.size());
    std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
    spoil_earlier_outputs(static_cast<int>(argv.size()), argv.data(), nullptr);
  };
  const auto as_launcher = [](Words words) {
    words[0] = TWINSTEP_SOURCE_DIR "/twinstep";
    run_shell("TWINSTEP_BUILD=none " + shell_words(words) + " 2>&1");  // whose build fails
  };
  for (const auto& [words, verdict] : std::vector<std::pair<Words, std::string>>{
           {{"twinstep", "run", "--markdown", notes, "--json", json}, "error"},
           {{"twinstep", "run", "--json=" + json}, "error"},
           {{"twinstep", "run", "--json", json, "--help"}, "pass"},
           {{"twinstep", "report", "--json", json}, "pass"},
           {{"twinstep", "check", "--", "python", "--json", json}, "pass"}}) {
    for (const auto& start : {+as_program, +as_launcher}) {
      scratch.write("a result.json", pass);
      start(words);
      EXPECT_EQ(Json::parse(read_text(json))["verdict"], verdict) << shell_words(words);
    }
  }
  EXPECT_EQ(read_text(notes), "mine");
}

TEST(Outputs, AResultThatCannotBePrintedIsNotExitZero) {
  const Scratch scratch;
  const Words full{"sh", "-c", R"("$@" >/dev/full)", "-"};
  for (const Words& words : {Words{"memory", write_small_scenario(scratch)}, Words{"--version"}}) {
    const Ending ending = run_program(words, full);
    EXPECT_EQ(ending.exit_code, 4);
    EXPECT_THAT(ending.err, HasSubstr("could not be written to stdout"));
  }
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

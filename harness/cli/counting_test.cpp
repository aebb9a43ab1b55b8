// The commands that count and run nothing: pack, flops and memory.

#include "harness/input/scenario/scenario.h"
#include "harness/testing/program.h"

namespace twinstep {
namespace {

using namespace testing;

TEST(Pack, ReportsRowsTokensAndFill) {
  const Scratch scratch;
  const Path file = scratch.write(
      "d.jsonl", "{\"text\": \"12345\"}\n{\"q\": \"1\", \"a\": \"2\"}\n{\"input_ids\": [1, 2]}\n");
  const Json json = run_program({"pack", file, "--max-length", "8", "--prompt-field", "q",
                                 "--completion-field", "a"})
                        .json;
  EXPECT_EQ(json["rows"], 2);
  EXPECT_EQ(json["tokens"], 11);
  EXPECT_EQ(json["fill"], 11.0 / 16);
  EXPECT_EQ(run_program({"pack", file, "--max-length", "0"}).exit_code, 2);
}

TEST(LongPack, MatchesThePublishedPackingsOfWikipediaAndSquad) {
  TWINSTEP_NEEDS_SHARED();
  const auto rows = [](const char* file, const char* length) {
    return run_program({"pack", shared_folder() / "data" / file, "--max-length", length})
        .json.at("rows")
        .get<int64_t>();
  };
  EXPECT_LE(rows("wikipedia-lengths.csv", "512"), 8'138'483);
  EXPECT_LE(rows("squad-lengths.csv", "384"), 40'631);
}

TEST(Flops, MultipliesByTheBatchPastTwoToThe64AndGivesUtilisation) {
  const Scratch scratch;
  const Json json = run_program({"flops", scratch.write("config.json", R"({"model_type": "gpt2"})"),
                                 "--length", "1024", "--batch", "1000000000", "--step-time", "1e6",
                                 "--devices", "10", "--peak-tflops", "100"})
                        .json;
  EXPECT_EQ(json["parameters"], 124'439'808);
  EXPECT_EQ(json["flops"]["needed"], "816787901952000000000");
  EXPECT_NEAR(json["utilisation"]["needed"], 0.816787901952, 1e-12);
}

TEST(Counting, TakesAMixtureOfExpertsAsAConfigOrItsFolder) {
  const Scratch scratch;
  const Path file = scratch.write("mixtral/config.json", R"({"model_type": "mixtral"})");
  for (const char* command : {"flops", "memory"}) {
    for (const Path& model : {file, file.parent_path()}) {
      const Json json = run_program({command, model}).json;
      EXPECT_EQ(json["parameters"], 46'702'792'704);
      EXPECT_EQ(json["active_parameters"], 12'879'925'248);
    }
    EXPECT_EQ(run_program({command, scratch.path() / "absent"}).exit_code, 2);
  }
  const Json sharded =
      run_program(with_settings({"memory", file}, {"precision=bf16", "zero={ranks=8, stage=3}"}))
          .json;
  EXPECT_EQ(sharded["state_bytes_per_rank"][0], 46'702'792'704 * 18 / 8);

  const Ending refused = run_program({"run", scratch.write("s.toml", "model.path = 'mixtral'")});
  EXPECT_EQ(refused.exit_code, 2);
  EXPECT_THAT(refused.err, HasSubstr("\"mixtral\", a mixture of experts"));
}

TEST(Flops, GivesTheParameterCountsOfMegatronsTable) {
  TWINSTEP_NEEDS_SHARED();
  std::istringstream table(read_text(shared_folder() / "data/megatron-2021-table1.csv"));
  const Scratch scratch;
  std::string line;
  std::getline(table, line);
  int count = 0;
  for (; std::getline(table, line); ++count) {
    std::ranges::replace(line, ',', ' ');
    double billions = 0;
    int heads = 0;
    int hidden = 0;
    int layers = 0;
    std::istringstream(line) >> billions >> heads >> hidden >> layers;
    const Json config{{"model_type", "gpt2"}, {"vocab_size", 51200}, {"n_positions", 2048},
                      {"n_head", heads},      {"n_embd", hidden},    {"n_layer", layers}};
    const Json json = run_program({"flops", scratch.write("config.json", to_text(config))}).json;
    EXPECT_NEAR(json.at("parameters").get<double>() / 1e9, billions, 0.05) << line;
  }
  EXPECT_GT(count, 0);
}

TEST(Flops, CountsAStepOfTheHeadlineWorkloadFromItsData) {
  TWINSTEP_NEEDS_SHARED();
  const Scratch scratch;
  const Json workload = scenario_json(load_scenario(shared_folder() / "workloads/sft-20m.toml"));
  const Json json = run_program({"flops", scratch.write("config.json", to_text(workload["model"])),
                                 "--data", workload["data"]["path"], "--batch", "16"})
                        .json;
  EXPECT_EQ(json["flops"]["needed"], "703617982464");
}

TEST(Memory, PredictsWhatARunMeasures) {
  const Scratch scratch;
  const Path scenario =
      write_small_scenario(scratch, "[zero]\nranks = 3\nstage = 2\noffload = true");
  const Json measured =
      run_program({"train", scenario, "--out", scratch.path() / "out"}).scenario()["memory"];
  const Json predicted = run_program({"memory", scenario}).json;
  for (const char* key :
       {"state_bytes_per_rank", "device_state_bytes_per_rank", "host_state_bytes_per_rank"}) {
    EXPECT_EQ(predicted.at(key), measured.at(key));
  }
}

TEST(Memory, TakesATrillionParametersOnThousandsOfRanks) {
  const Scratch scratch;
  const Path scenario =
      scratch.write("huge.toml",
                    "precision = 'bf16'\nzero = {ranks = 3072, stage = 3}\n"
                    "model = {model_type = 'gpt2', n_embd = 25600, n_head = 160, n_layer = 128}");
  const Json json = run_program({"memory", scenario}).json;
  EXPECT_NEAR(
      json.at("state_bytes_per_rank")[3071].get<double>() / json.at("parameters").get<double>(),
      18.0 / 3072, 1e-7);
}

}  // namespace
}  // namespace twinstep

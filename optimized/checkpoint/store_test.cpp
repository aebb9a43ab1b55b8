#include "optimized/checkpoint/store.h"

#include "harness/io/sha256.h"
#include "harness/judge/judge.h"
#include "harness/testing/thread_ranks.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;
namespace fs = std::filesystem;

class Checkpoints : public ::testing::Test {
 protected:
  Checkpoints() {
    spec.steps = 6;
    spec.shuffle = true;
    spec.loss_scale.growth_interval = 2;
    spec.optimizer.schedule = Schedule::cosine;
  }

  void save(ThreadRanks& ranks) const {
    ranks.on_each([&](RankTrainer& trainer, int rank) { store.save(trainer, rank == 0, 2); });
  }

  void train_and_save(int steps) {
    ThreadRanks ranks(spec, corpus, start_from(weights));
    for (int step = 0; step < steps; ++step) {
      ranks.step();
      save(ranks);
    }
  }

  Checkpoint newest() { return store.recover(notices).value(); }  // NOLINT(*-optional-access)

  std::set<std::string> names() const {
    std::set<std::string> all;
    for (const Path& path : fs::directory_iterator(scratch.path())) all.insert(path.filename());
    return all;
  }

  TrainingSpec spec = small_training("llama", Precision::fp16);
  DocumentList corpus{random_documents(17, 40, 53)};
  TensorMap weights = random_weights(spec.model);
  Scratch scratch;
  CheckpointStore store{scratch.path(), {{"optimizer", {{"lr", 0.01}}}}};
  std::vector<std::string> notices;
};

TEST_F(Checkpoints, AManifestWithARightChecksumStillNeedsItsFields) {
  train_and_save(1);
  const Path folder = newest().folder();
  const Json whole = Json::parse(read_text(folder / "checkpoint.json"));
  for (const char* change :
       {R"({"identity": null})", R"({"progress": {"steps": "one"}})",
        R"({"progress": {"flops": {"needed": "x"}}})", R"({"files": 3})",
        R"({"progress": {"tokens": 1e106}})", R"({"progress": {"documents": -1}})",
        R"({"files": {"../other": ""}})"}) {
    Json manifest = whole;
    manifest.merge_patch(Json::parse(change));
    manifest.erase("sha256");
    const std::string checksum = Sha256().add(to_text(manifest)).finish();
    manifest["sha256"] = checksum;
    write_atomically(folder / "checkpoint.json", {to_text(manifest)});
    EXPECT_THROW(Checkpoint{folder}, DamagedCheckpoint) << change;
  }
}

TEST_F(Checkpoints, ResumeOnAnyRanksAndStageWithoutTheJudgeNoticing) {
  Judge judge(Script{spec, &corpus, weights});
  Start start = start_from(weights);
  for (const ZeroSpec zero : {ZeroSpec{3, 2, true},
                              {1, 0, false},
                              {4, 3, false},
                              {2, 0, true},
                              {2, 1, false},
                              {3, 3, true}}) {
    spec.zero = zero;
    ThreadRanks ranks(spec, corpus, start);
    EXPECT_EQ(failures(judge.judge(ranks.recorded_step())), "");
    save(ranks);
    ranks.on_each([&](RankTrainer& trainer, int rank) {
      if (rank == 0) {
        EXPECT_EQ(newest().progress(), trainer.progress());
      }
    });
    start = newest().start();
  }
  EXPECT_THAT(names(), ElementsAre("checkpoint-0000000005", "checkpoint-0000000006"));
}

TEST_F(Checkpoints, DamageToAnyFileIsNamedAndTheOneBeforeIsUsed) {
  train_and_save(2);
  const Path last = scratch.path() / "checkpoint-0000000002";
  const Scratch original;
  fs::copy(last, original.path());
  const std::vector<std::function<void(const Path&)>> damages{
      [](const Path& file) { fs::remove(file); },
      [](const Path& file) { fs::resize_file(file, fs::file_size(file) / 2); },
      [](const Path& file) {
        std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
        const char byte = static_cast<char>(stream.seekg(-100, std::ios::end).get() ^ 1);
        stream.seekp(-100, std::ios::end).put(byte);
      }};
  for (const Path& file : fs::directory_iterator(original.path())) {
    for (const auto& damage : damages) {
      fs::copy(original.path(), last,
               fs::copy_options::overwrite_existing | fs::copy_options::recursive);
      damage(last / file.filename());
      notices.clear();
      EXPECT_EQ(newest().progress().steps, 1);
      EXPECT_THAT(notices, ElementsAre(HasSubstr((last / file.filename()).string())));
    }
  }
  EXPECT_THAT(names(), Contains("checkpoint-0000000002.damaged"));
}

TEST_F(Checkpoints, OnlyDamagedOnesAreRefusedAndLeftAlone) {
  train_and_save(1);
  scratch.write("checkpoint-0000000001/checkpoint.json", "{}");
  EXPECT_THAT(input_error([&] { newest(); }), HasSubstr("every checkpoint there is damaged"));
  EXPECT_THAT(names(), ElementsAre("checkpoint-0000000001"));
}

TEST_F(Checkpoints, AnUnfinishedSaveIsNeverChosen) {
  train_and_save(1);
  scratch.write("checkpoint.partial/state-0000.safetensors", "torn");
  EXPECT_EQ(newest().progress().steps, 1);
  EXPECT_THAT(notices, IsEmpty());
}

TEST_F(Checkpoints, AnotherRunsAreRefusedWithTheKeyThatDiffers) {
  train_and_save(1);
  const CheckpointStore other(scratch.path(), {{"optimizer", {{"lr", 0.02}}}});
  EXPECT_THAT(input_error([&] { other.recover(notices); }),
              HasSubstr("optimizer.lr is 0.01 there, and 0.02 here"));
}

TEST_F(Checkpoints, ANewerFormatIsNotTakenForDamage) {
  train_and_save(1);
  Json manifest{{"format", "twinstep-checkpoint/2"}};
  manifest["sha256"] = Sha256().add(to_text(manifest)).finish();
  scratch.write("checkpoint-0000000002/checkpoint.json", to_text(manifest));
  EXPECT_THAT(input_error([&] { newest(); }), HasSubstr("use a newer Twinstep"));
}

TEST_F(Checkpoints, AnOptionThatWasOffCannotBeTurnedOnButOtherKeysMayBeNew) {
  train_and_save(1);
  const auto recover_as = [&](const Json& more) {
    Json identity = store.identity();
    identity.update(more);
    return input_error([&] { CheckpointStore(scratch.path(), identity).recover(notices); });
  };
  EXPECT_THAT(recover_as({{"loss", {{"z_loss", 0.5}}}}),
              HasSubstr("loss.z_loss is \"unset\" there, and 0.5 here"));
  EXPECT_THAT(recover_as({{"model", {{"rope_scaling", {{"factor", 2}}}}}}),
              HasSubstr("model.rope_scaling.factor"));
  EXPECT_EQ(recover_as({{"added_later", 1}, {"model", {{"mlp_bias", false}}}}),
            "no InputError was thrown");
}

}  // namespace
}  // namespace twinstep::optimized

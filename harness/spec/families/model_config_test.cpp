#include "harness/spec/families/model_config.h"

#include "harness/io/files.h"
#include "harness/spec/families/families.h"
#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

using namespace twinstep::testing;

ModelSpec counted(const Json& json) {
  Settings config(json, "config.json");
  std::vector<std::string> notices;
  return read_model_config(config, ConfigUse::count, notices);
}

// Ranks and checkpoints get the model as its resolved config.
TEST(ModelConfig, TheResolvedConfigReadsBackAsItself) {
  for (const Family& family : kFamilies) {
    const ModelSpec model = counted({{"model_type", family.model_type}});
    EXPECT_EQ(counted(model_config_json(model)).config, model.config);
  }
  for (const std::string& family : trained_families()) {
    const ModelSpec model = small_model(family);
    const ModelSpec again = model_from(model_config_json(model));
    EXPECT_EQ(again.config, model.config);
    for (size_t i = 0; i < model.layers.size(); ++i) {
      EXPECT_EQ(again.layers[i].attention.rope, model.layers[i].attention.rope) << family;
      EXPECT_EQ(again.layers[i].attention.window, model.layers[i].attention.window) << family;
    }
  }
}

TEST(ModelConfig, NoFamilyPassesOverAKeyThatChangesTheModel) {
  for (const std::string& family : trained_families()) {
    for (const auto& [key, value] :
         std::map<std::string, std::string>{{"is_causal", "false"},
                                            {"add_cross_attention", "true"},
                                            {"logit_scale", "0.5"},
                                            {"quantization_config", R"({"bits": 4})"}}) {
      const std::string changes = fmt::format(R"({{"{}": {}}})", key, value);
      EXPECT_THAT(input_error([&] { small_model(family, changes); }), HasSubstr(key)) << family;
    }
  }
}

TEST(ModelConfig, PublishedModelsHaveTheirPublishedSizes) {
  TWINSTEP_NEEDS_SHARED();
  for (const auto& [name, parameters] :
       std::map<std::string, int64_t>{{"qwen3-4b", 4'022'468'096},
                                      {"qwen3-30b-a3b", 30'532'122'624},
                                      {"gpt-oss-20b", 20'914'757'184}}) {
    const Json config = Json::parse(read_text(shared_folder() / "samples" / name / "config.json"));
    EXPECT_EQ(parameter_count(counted(config)), parameters) << name;
  }
}

}  // namespace
}  // namespace twinstep

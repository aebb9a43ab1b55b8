#include "harness/input/scenario/scenario.h"
#include "harness/input/data/shards.h"
#include "harness/input/scenario/model_folder.h"
#include "harness/io/errors.h"
#include "harness/io/process/places.h"

#include "harness/input/scenario/toml_settings.h"
#include "harness/input/scenario/training_config.h"
#include "harness/spec/families/model_config.h"

#include <fmt/format.h>

#include <algorithm>

namespace twinstep {
namespace {

constexpr int64_t kMaxRanks = 1 << 20;
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kLastStage = 3;
constexpr Range kSeconds{1, 1e6, true, true, "from 1 to 1000000"};

std::optional<int> small_integer(Settings& table, const std::string& key, int64_t low,
                                 int64_t high) {
  const auto value = table.integer(key, low, high);
  return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
}

std::optional<Path> read_path(Settings& table, const Path& folder, const char* key,
                              bool globs = false) {
  const auto text = table.text(key);
  if (!text) return std::nullopt;
  Path path = table.set_on_command_line(key) ? Path(*text) : folder / *text;
  std::error_code error;
  if (text->empty() || !(std::filesystem::exists(path, error) || (globs && is_glob(path)))) {
    table.fail(key, fmt::format("names \"{}\", which does not exist; a path in a scenario is "
                                "relative to that file, and one in --set to the working folder",
                                path.string()));
  }
  return path;
}

// The model of a scenario that names none.
Json tiny_llama() {
  return {{"model_type", "llama"},    {"vocab_size", 320},
          {"hidden_size", 64},        {"intermediate_size", 176},
          {"num_hidden_layers", 2},   {"num_attention_heads", 4},
          {"num_key_value_heads", 2}, {"max_position_embeddings", 1024}};
}

void read_model(Settings table, const Path& folder, ConfigUse use, Scenario& scenario) {
  scenario.model_path = read_path(table, folder, "path");
  if (const auto name = table.text("name")) {
    if (scenario.model_path) table.fail("name", "and model.path both name a model; set only one");
    scenario.model_path =
        download_model(*name, table.text("revision").value_or("main"), use, table.locate("name"));
  }
  if (scenario.model_path) {
    const Path file = *scenario.model_path / "config.json";
    const Settings config(parse_python_json(read_text(file), file.string()), file.string());
    table = table.over(config.json(), file.string());
  }
  ModelSpec& model = scenario.training.model;
  if (use == ConfigUse::train) {
    model = read_model_config(table, use, scenario.notices);
  } else if (auto found = read_config_to_count(table, scenario.notices); found.index() == 0) {
    model = std::get<ModelSpec>(std::move(found));
  } else {
    scenario.library_model = std::get<LibraryConfig>(std::move(found));
    model = {.type = table.text("model_type").value_or(""),
             .vocab_size = kMaxCount,
             .max_positions = kMaxCount};
  }
}

void read_batch(Settings& table, BatchSpec& batch) {
  batch.documents = table.integer("documents", 1, kMaxCount).value_or(batch.documents);
  batch.micro_batch_tokens =
      table.integer("micro_batch_tokens", 1, kMaxCount).value_or(batch.micro_batch_tokens);
  batch.packing = table.boolean("packing").value_or(batch.packing);
  batch.share_prefixes = table.boolean("share_prefixes").value_or(batch.share_prefixes);
}

void read_tokenizer(Settings& table, const Path& folder, Scenario& scenario) {
  if (table.raw("tokenizer") == "bytes") return;
  std::optional<Path> chosen;
  if (const auto name = table.text("tokenizer")) {
    if (!scenario.data.path) table.fail("tokenizer", "is for the text of a file; set data.path");
    chosen = find_tokenizer(*name, table.set_on_command_line("tokenizer") ? Path() : folder);
  }
  const std::optional<Path> home = chosen ? chosen : scenario.model_path;
  if (!home || !scenario.data.path) return;
  if (std::filesystem::exists(*home / "tokenizer.json")) {
    scenario.data.tokenizer = home;
  } else if (chosen) {
    table.expect("tokenizer", "a folder with a tokenizer.json, a name on the hub, or \"bytes\"");
  } else {
    scenario.notices.emplace_back(
        "the model's folder has no tokenizer.json, so any text is read as bytes");
  }
}

void read_data(Settings& table, const Path& folder, Scenario& scenario) {
  DataSpec& data = scenario.data;
  TrainingSpec& training = scenario.training;
  data.path = read_path(table, folder, "path", /*globs=*/true);
  read_tokenizer(table, folder, scenario);
  data.chat_template = read_path(table, folder, "chat_template");
  if (data.chat_template && !data.tokenizer)
    table.fail("chat_template", "needs a tokenizer; set data.tokenizer");
  data.ignore_fields = table.texts("ignore_fields");
  if (table.text("rules")) {  // release 0.3.0 wrote it into results
    scenario.notices.emplace_back(
        "data.rules is ignored, since data is read in one way only; remove it");
  }
  data.prompt_field = table.text("prompt_field").value_or(data.prompt_field);
  data.completion_field = table.text("completion_field").value_or(data.completion_field);
  data.limit = table.integer("limit", 1, kMaxCount);
  data.overlong = table.choice<Overlong>("overlong").value_or(data.overlong);
  training.shuffle = table.boolean("shuffle").value_or(training.shuffle);

  const int64_t positions = training.model.max_positions;
  const int64_t tokens = training.batch.micro_batch_tokens;
  const int64_t limit = training.model.length_limit.value_or(positions);
  data.max_length =
      table.integer("max_length", 1, kMaxCount).value_or(std::min({positions, limit, tokens}));
  if (data.max_length > positions) {
    table.expect("max_length", fmt::format("at most the model's {} positions", positions));
  }
  if (data.max_length > limit) {
    table.expect("max_length", fmt::format("at most {}: beyond that, this model's rotary positions "
                                           "depend on the other documents of a batch",
                                           limit));
  }
  if (data.max_length > tokens) {
    table.expect("max_length",
                 fmt::format("at most batch.micro_batch_tokens, which is {}", tokens));
  }
  const auto masking = table.choice<Masking>("masking");
  if (masking && data.path)
    table.fail("masking", "is for seeded documents; a file has its own labels");
  data.masking = masking.value_or(data.masking);
  data.min_length = table.integer("min_length", 1, data.max_length);
  if (data.min_length && data.path) {
    table.fail("min_length",
               "is for seeded documents, and no record of a file is dropped; remove it");
  }
  const auto group_size = table.integer("group_size", 1, kMaxCount);
  const auto prompt_length = table.integer("prompt_length", 0, data.max_length);
  if ((group_size || prompt_length) && data.path) {
    table.fail(group_size ? "group_size" : "prompt_length",
               "is for seeded documents; what a file's have in common is found without it");
  }
  data.group_size = group_size.value_or(data.group_size);
  data.prompt_length = prompt_length.value_or(data.prompt_length);
}

void read_zero(Settings& table, Scenario& scenario) {
  ZeroSpec& zero = scenario.training.zero;
  zero.ranks = small_integer(table, "ranks", 1, kMaxRanks).value_or(zero.ranks);
  zero.stage = small_integer(table, "stage", 0, kLastStage).value_or(zero.stage);
  zero.offload = table.boolean("offload").value_or(zero.offload);
  zero.overlap = table.boolean("overlap").value_or(zero.overlap);
  zero.late_copies = table.boolean("late_copies").value_or(zero.late_copies);
  scenario.stall_seconds = table.number("stall_seconds", kSeconds).value_or(scenario.stall_seconds);
  scenario.timeout_seconds =
      table.number("timeout_seconds", kSeconds).value_or(scenario.timeout_seconds);
}

void read_events(Settings array, Scenario& scenario) {
  const TrainingSpec& training = scenario.training;
  std::vector<Settings> tables;
  for (size_t i = 1; i <= array.json().size(); ++i)
    tables.push_back(array.table(std::to_string(i)));
  const auto step_of = [](const Settings& table) {
    return table.json().value("after_step", Json());
  };
  std::ranges::stable_sort(tables, std::less(), step_of);

  int ranks = training.zero.ranks;
  for (Settings& table : tables) {
    const auto action = table.choice<Action>("do");
    const auto after_step = table.integer("after_step", 0, training.steps - 1);
    ScriptEvent event{.after_step = after_step.value_or(0), .action = action.value_or(Action{})};
    if (action != Action::restart)
      event.rank = small_integer(table, "rank", 0, ranks - 1).value_or(0);
    if (event.action == Action::restart) {
      event.ranks = small_integer(table, "ranks", 1, kMaxRanks);
      event.stage = small_integer(table, "stage", 0, kLastStage);
      ranks = event.ranks.value_or(ranks);
    }
    if (action == Action::kill) event.in_save = table.boolean("in_save").value_or(false);
    if (event.in_save && event.rank != 0) table.expect("rank", "0, which is the rank that writes");
    table.refuse_unknown_keys();
    if (!action) table.expect("do", "one of restart, kill, overflow");
    if (!after_step) table.expect("after_step", "the step after which the event happens");
    if (action == Action::overflow && training.precision != Precision::fp16) {
      table.fail("do", "is \"overflow\", which needs a loss scale; set precision = \"fp16\"");
    }
    scenario.events.push_back(event);
  }
}

Bug read_bug(Settings& table) {
  const auto text = [&](const char* key) { return table.text(key).value_or(""); };
  const auto stage = table.choice<Stage>("stage");
  Bug bug{.family = text("family"),
          .source = text("source"),
          .trigger = text("trigger"),
          .note = text("note"),
          .not_applicable = text("not_applicable"),
          .stage = stage.value_or(Stage{}),
          .step = table.integer("step", 1, kMaxCount),
          .says = text("says"),
          .hidden_by = table.texts("hidden_by"),
          .script = text("script"),
          .against = table.choice<ScriptOracle>("against").value_or(ScriptOracle::base)};
  const Direction direction = table.choice<Direction>("direction").value_or(Direction::backward);
  if (const auto module = table.text("module")) bug.module = {*module, direction};
  table.refuse_unknown_keys();
  if (!stage && bug.not_applicable.empty()) table.expect("stage", "the stage at which it shows");
  return bug;
}

// TOML's integers end at 2^63, so a larger count is a string of digits.
FlopCount read_flop_count(Settings& table, const std::string& key) {
  const Json value = table.raw(key);
  if (!value.is_string()) return table.integer(key, 0, INT64_MAX).value_or(0);
  try {
    return FlopCount::parse(value);
  } catch (const InputError&) {
    table.expect(key, "a whole number below 2^128, in quotes if it is above 2^63");
  }
}

void note_idle_globs(Scenario& scenario) {
  const auto parameters = parameters_of(scenario.training.model);
  for (const std::string& glob : scenario.training.optimizer.no_decay) {
    const auto matches = [&](const Parameter& each) { return glob_matches(glob, each.name); };
    if (std::ranges::none_of(parameters, matches)) {
      scenario.notices.push_back(fmt::format(
          "optimizer.no_decay: \"{}\" matches no parameter; a glob must match a whole name", glob));
    }
  }
}

Scenario read_scenario(Settings root, const std::string& name, const Path& folder, ConfigUse use) {
  Scenario scenario{.name = name};
  TrainingSpec& training = scenario.training;
  scenario.description = root.text("description").value_or("");
  training.seed = root.integer("seed", INT64_MIN, INT64_MAX).value_or(training.seed);
  training.steps = root.integer("steps", 1, kMaxCount).value_or(training.steps);
  training.precision = root.choice<Precision>("precision").value_or(training.precision);
  training.device = root.choice<Device>("device").value_or(training.device);
  training.matmul = root.choice<MatmulLibrary>("matmul").value_or(training.matmul);
  training.fused_kernels = root.boolean("fused_kernels").value_or(training.fused_kernels);
  training.fused_optimizer = root.boolean("fused_optimizer").value_or(training.fused_optimizer);
  training.deterministic = root.boolean("deterministic").value_or(training.deterministic);
  training.recompute = root.boolean("recompute").value_or(training.recompute);
  scenario.threads = small_integer(root, "threads", 1, kMaxThreads);

  training.earlier_flops = read_flop_count(root, "earlier_flops");
  scenario.fault = root.text("fault").value_or("");
  scenario.fault_size = root.number("fault_size", kPositive).value_or(scenario.fault_size);
  if (Settings bug = root.table("bug"); !bug.json().empty()) scenario.bug = read_bug(bug);

  if (root.raw("model").is_null()) {
    training.model = model_from(tiny_llama());
  } else {
    read_model(root.table("model"), folder, use, scenario);
  }
  std::array tables{root.table("batch"),     root.table("data"), root.table("loss"),
                    root.table("optimizer"), root.table("zero"), root.table("checkpoint"),
                    root.table("expect")};
  auto& [batch, data, loss, optimizer, zero, checkpoint, expect] = tables;
  const Settings events = root.array("events");
  read_batch(batch, training.batch);
  read_data(data, folder, scenario);
  training.objective = read_trained_objective(loss);
  scenario.data.rollouts = training.objective.takes_rollouts();
  training.loss_scale = read_loss_scale(loss);
  training.optimizer = read_optimizer(optimizer);
  read_zero(zero, scenario);
  scenario.checkpoint_every = checkpoint.integer("every", 1, kMaxCount);
  scenario.checkpoints_kept =
      checkpoint.integer("keep", 2, kMaxCount).value_or(scenario.checkpoints_kept);
  scenario.min_speedup = expect.number("min_speedup", kPositive);
  scenario.timed = root.boolean("timed").value_or(scenario.timed);
  if (scenario.min_speedup && !scenario.timed)
    expect.fail("min_speedup", "needs a timing, and timed is false; remove one of them");
  if (training.device == Device::emulated) {
    if (scenario.min_speedup) {
      scenario.notices.emplace_back("expect.min_speedup is not checked: the device is emulated");
    }
    scenario.timed = false;
    scenario.min_speedup.reset();
  }

  // Only now are all keys known, so that one in the wrong table can be pointed to its own.
  root.refuse_unknown_keys();
  for (const Settings& table : tables) table.refuse_unknown_keys();
  read_events(events, scenario);
  if (!scenario.library_model) note_idle_globs(scenario);
  return scenario;
}

// `--set model.num_hidden_layers=3` on a file without a model changes the tiny Llama. It does not
// start from transformers' 7B one, as a [model] table in the file would.
void spell_out_tiny_model(Json& root, const std::vector<std::string>& overrides) {
  const auto names_another = [](const std::string& assignment) {
    return assignment.starts_with("model.path") || assignment.starts_with("model.name") ||
           (assignment.starts_with("model.model_type") &&
            assignment.find("llama") == std::string::npos);
  };
  if (root.contains("model") || std::ranges::any_of(overrides, names_another)) return;
  root["model"] = tiny_llama();
}

}  // namespace

bool Scenario::overflows_in(int64_t step) const {
  return std::ranges::any_of(events, [&](const ScriptEvent& event) {
    return event.action == Action::overflow && event.after_step + 1 == step;
  });
}

bool Scenario::pauses_after(int64_t step) const {
  const auto stops = [&](const ScriptEvent& event) {
    return event.action != Action::overflow && event.after_step == step;
  };
  return step == training.steps || (checkpoint_every && step % *checkpoint_every == 0) ||
         std::ranges::any_of(events, stops);
}

Scenario load_scenario(const Path& file, const std::vector<std::string>& overrides, ConfigUse use) {
  const auto amend = [&](Json& root) { spell_out_tiny_model(root, overrides); };
  Scenario scenario =
      read_scenario(read_toml(file, overrides, amend), file.stem(), file.parent_path(), use);
  scenario.file = file;
  return scenario;
}

Scenario scenario_of_config(const Path& config, const std::vector<std::string>& overrides) {
  const std::string file = config.string();
  Json root{{"model", read_config_file(config).json()}};
  Settings::Origins origins;
  for (const std::string& each : overrides) origins[apply_override(root, each)] = "--set";
  return read_scenario({root, file, origins}, file, {}, ConfigUse::count);
}

Path builtin_scenarios(const std::string& purpose) {
  return std::filesystem::proximate(shipped_scenarios() / purpose);
}

std::vector<Path> scenarios_in(const Path& folder) {
  std::vector<Path> files;
  for (const Path& file : std::filesystem::recursive_directory_iterator(folder)) {
    if (file.extension() == ".toml" && !file.filename().string().starts_with('.'))
      files.push_back(file);
  }
  std::ranges::sort(files);
  return files;
}

Scenario scenario_from_json(const Json& json, const std::string& name) {
  return read_scenario({json, name}, name, {}, ConfigUse::train);
}

}  // namespace twinstep

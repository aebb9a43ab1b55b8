#include "harness/cli/commands.h"
#include "harness/io/errors.h"
#include "harness/input/data/dataset.h"
#include "harness/result/terminal.h"
#include "harness/spec/families/model_config.h"
#include "optimized/flops/flop_counter.h"

namespace twinstep {
namespace {

struct StepCost {
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  Flops flops;
};

ModelSpec read_model(Path file) {
  if (std::error_code error; std::filesystem::is_directory(file, error)) file /= "config.json";
  Settings config(parse_json(read_text(file), file.string()), file.string());
  if (config.raw("model_type").is_null())
    config.expect("model_type", "one of llama, qwen2, mistral, gpt2");
  std::vector<std::string> dropout;  // costs no products
  return read_model_config(config, ConfigUse::count, dropout);
}

StepCost cost_of_rows(const optimized::FlopCounter& counter, int64_t length, int64_t batch) {
  StepCost cost{batch, batch * length, batch * (length - 1),
                counter.of_document(length, length - 1)};
  for (const auto& [name, count] : kFlopConventions) cost.flops.*count *= batch;
  return cost;
}

StepCost cost_of_file(const optimized::FlopCounter& counter, const ModelSpec& model,
                      const FlopsOptions& options, std::vector<std::string>& notices) {
  DataSpec data = options.data;
  data.max_length = options.length.value_or(model.max_positions);
  data.limit = options.batch;
  StepCost cost;
  const DataReport report = scan_data_file(data, model.vocab_size, [&](const Document& document) {
    if (cost.documents == options.batch) return;
    cost.documents += 1;
    cost.tokens += document.length();
    cost.targets += document.targets();
    cost.flops += counter.of_document(document.length(), document.targets());
  });
  if (auto notice = overlong_notice(data, report)) notices.push_back(std::move(*notice));
  return cost;
}

}  // namespace

CommandResult flops_command(const FlopsOptions& options) {
  const ModelSpec model = read_model(options.config);
  const optimized::FlopCounter counter(model);
  std::vector<std::string> notices;
  const int64_t length = options.length.value_or(model.max_positions);
  if (length > model.max_positions) {
    notices.push_back(
        fmt::format("--length is above the model's {} positions", model.max_positions));
  }
  const StepCost cost = options.data.path
                            ? cost_of_file(counter, model, options, notices)
                            : cost_of_rows(counter, length, options.batch.value_or(1));

  Json json{{"format", "twinstep-flops/1"}, {"parameters", parameter_count(model)},
            {"documents", cost.documents},  {"tokens", cost.tokens},
            {"targets", cost.targets},      {"notices", notices}};
  std::vector<std::vector<std::string>> rows{{"convention", "FLOPs a step"}};
  if (options.step_time) rows[0].emplace_back("a device");
  if (options.peak_tflops) rows[0].emplace_back("utilisation");
  for (const auto& [name, count] : kFlopConventions) {
    if (count == &Flops::executed) continue;  // only a run has it
    const FlopCount flops = cost.flops.*count;
    json["flops"][name] = flops.decimal();
    rows.push_back({name, with_commas(flops.decimal())});
    if (!options.step_time) continue;
    const double rate =
        flops.approximate() / *options.step_time / static_cast<double>(options.devices);
    json["flops_per_second_per_device"][name] = rate;
    rows.back().push_back(in_units(rate, "FLOP/s"));
    if (!options.peak_tflops) continue;
    const double utilisation = rate / (*options.peak_tflops * 1e12);
    json["utilisation"][name] = utilisation;
    rows.back().push_back(fmt::format("{:.1f}%", 100 * utilisation));
  }

  fmt::print("{}\n{}",
             format_table({{"parameters", with_commas(parameter_count(model))},
                           {"documents", with_commas(cost.documents)},
                           {"tokens", with_commas(cost.tokens)},
                           {"targets", with_commas(cost.targets)}},
                          {1}),
             format_table(rows, {1, 2, 3}));
  for (const std::string& notice : notices) fmt::print("note: {}\n", notice);
  return {ExitCode::ok, json};
}

}  // namespace twinstep

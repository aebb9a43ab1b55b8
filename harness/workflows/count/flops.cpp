#include "harness/workflows/count/flops.h"

#include "harness/input/data/dataset.h"
#include "harness/input/scenario/library_model.h"
#include "harness/input/scenario/model_folder.h"
#include "harness/io/errors.h"
#include "harness/spec/families/model_config.h"
#include "harness/workflows/count/shared_prefixes.h"
#include "optimized/flops/flop_counter.h"

#include <ranges>

namespace twinstep {
namespace {

constexpr int64_t kMostSharing = 4096;  // documents that are held at once, to find their prefixes

bool is_trainable(Settings config) {
  try {
    std::vector<std::string> notices;
    read_model_config(config, ConfigUse::train, notices);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

/// All that is asked of a model here.
struct Counter {
  std::function<Flops(int64_t length, int64_t targets)> of_document;
  int64_t vocab_size = 0;
  std::optional<int64_t> positions;
  int64_t length = 0;  // of a document; with a data file, the most
};

Counter counter_of(const ModelSpec& model, const FlopsRequest& request, FlopsResult& result) {
  result.architecture = model.architecture;
  result.length_limit = model.length_limit;
  result.parameters = parameter_count(model);
  result.active_parameters = active_parameter_count(model);
  return {std::bind_front(&optimized::FlopCounter::of_document, optimized::FlopCounter(model)),
          model.vocab_size, model.max_positions, request.length.value_or(model.max_positions)};
}

Counter counter_of(const LibraryConfig& config, const FlopsRequest& request, FlopsResult& result) {
  const auto model =
      std::make_shared<LibraryModel>(config, Precision::fp32, request.length, !request.data.path);
  result.architecture = model->architecture;
  std::ranges::copy(model->notices, std::back_inserter(result.notices));
  optimized::FlopShape shape{.layers = std::ssize(model->groups) - 2,
                             .hidden_size = model->hidden_size,
                             .vocab_size = model->vocab_size,
                             .per_pair = {{INT64_MAX, model->per_pair}}};
  for (const Parameter& each : std::views::join(model->groups)) {
    result.parameters += each.size();
    result.active_parameters += each.active_size();
    if (each.role != ParameterRole::embedding && each.role != ParameterRole::head)
      shape.body += each.active_size();
  }
  const auto of_document = [model, formulas = optimized::FlopCounter(shape)](int64_t length,
                                                                             int64_t targets) {
    Flops flops = formulas.of_document(length, targets);
    const auto [needed, executed] = model->of_document(length);
    flops.needed = 2 * (needed + FlopCount(model->per_target) * targets);
    flops.executed = 2 * executed;
    return flops;
  };
  return {of_document, model->vocab_size, model->positions,
          request.length.value_or(model->positions.value_or(0))};
}

StepCost cost_of_rows(const Counter& counter, int64_t batch) {
  const int64_t length = counter.length;
  StepCost cost{.documents = batch,
                .tokens = batch * length,
                .targets = batch * (length - 1),
                .flops = counter.of_document(length, length - 1)};
  for (const auto& [name, count] : kFlopConventions) cost.flops.*count *= batch;
  return cost;
}

StepCost cost_of_file(const Counter& counter, const FlopsRequest& request,
                      std::vector<std::string>& notices) {
  DataSpec data = with_tokenizer_found(request.data);
  data.max_length = counter.length;
  data.limit = request.batch;
  StepCost cost;
  SharedPrefixes prefixes(std::min(request.batch.value_or(kMostSharing), kMostSharing),
                          [&](int64_t length) {
                            cost.shared_tokens += length;
                            cost.shared_flops += counter.of_document(length, 0).needed;
                          });
  const DataReport report = scan_data_file(data, counter.vocab_size, [&](const Document& document) {
    if (cost.documents == request.batch) return;
    cost.documents += 1;
    cost.tokens += document.length();
    cost.targets += document.targets();
    cost.flops += counter.of_document(document.length(), document.targets());
    prefixes.add(document);
  });
  prefixes.end_step();
  std::ranges::move(data_notices(data, report), std::back_inserter(notices));
  return cost;
}

}  // namespace

FlopsResult count_flops(const FlopsRequest& request) {
  const Path file = find_config(request.config);
  FlopsResult result{.trainable = is_trainable(read_config_file(file))};
  const Counter counter =
      std::visit([&](const auto& model) { return counter_of(model, request, result); },
                 read_config_to_count(read_config_file(file), result.notices));
  if (counter.positions && counter.length > *counter.positions) {
    result.notices.push_back(
        fmt::format("--length is above the model's {} positions", *counter.positions));
  }
  result.step = request.data.path ? cost_of_file(counter, request, result.notices)
                                  : cost_of_rows(counter, request.batch.value_or(1));
  for (const auto& [name, member] : kFlopConventions) {
    if (member == &Flops::executed && result.step.flops.executed == 0) continue;  // nothing ran
    ConventionCount& count = result.conventions.emplace_back(
        ConventionCount{.name = name, .flops = result.step.flops.*member});
    if (!request.step_time) continue;
    const double rate =
        count.flops.approximate() / *request.step_time / static_cast<double>(request.devices);
    count.flops_per_second = rate;
    if (request.peak_tflops) count.utilisation = rate / (*request.peak_tflops * 1e12);
  }
  return result;
}

}  // namespace twinstep

#include "harness/workflows/count/flops.h"

#include "harness/input/data/dataset.h"
#include "harness/input/scenario/model_folder.h"
#include "harness/io/errors.h"
#include "harness/spec/families/model_config.h"
#include "harness/workflows/count/shared_prefixes.h"
#include "optimized/flops/flop_counter.h"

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

StepCost cost_of_rows(const optimized::FlopCounter& counter, int64_t length, int64_t batch) {
  StepCost cost{.documents = batch,
                .tokens = batch * length,
                .targets = batch * (length - 1),
                .flops = counter.of_document(length, length - 1)};
  for (const auto& [name, count] : kFlopConventions) cost.flops.*count *= batch;
  return cost;
}

StepCost cost_of_file(const optimized::FlopCounter& counter, const ModelSpec& model,
                      const FlopsRequest& request, std::vector<std::string>& notices) {
  DataSpec data = with_tokenizer_found(request.data);
  data.max_length = request.length.value_or(model.max_positions);
  data.limit = request.batch;
  StepCost cost;
  SharedPrefixes prefixes(std::min(request.batch.value_or(kMostSharing), kMostSharing),
                          [&](int64_t length) {
                            cost.shared_tokens += length;
                            cost.shared_flops += counter.of_document(length, 0).needed;
                          });
  const DataReport report = scan_data_file(data, model.vocab_size, [&](const Document& document) {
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
  Settings config = read_config_file(file);
  std::vector<std::string> notices;
  const ModelSpec model = read_model_config(config, ConfigUse::count, notices);
  const optimized::FlopCounter counter(model);
  FlopsResult result{.architecture = model.architecture,
                     .trainable = is_trainable(read_config_file(file)),
                     .length_limit = model.length_limit,
                     .parameters = parameter_count(model),
                     .active_parameters = active_parameter_count(model),
                     .notices = notices};
  const int64_t length = request.length.value_or(model.max_positions);
  if (length > model.max_positions) {
    result.notices.push_back(
        fmt::format("--length is above the model's {} positions", model.max_positions));
  }
  result.step = request.data.path ? cost_of_file(counter, model, request, result.notices)
                                  : cost_of_rows(counter, length, request.batch.value_or(1));
  for (const auto& [name, member] : kFlopConventions) {
    if (member == &Flops::executed) continue;  // only a run has it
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

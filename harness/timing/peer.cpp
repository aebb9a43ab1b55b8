#include "harness/timing/peer.h"

#include "harness/io/errors.h"
#include "reference/optimizers/optimizer.h"
#include "reference/progress.h"

#include <thread>

namespace twinstep {
namespace {

// How long an OpenMP thread may spin after its work.
constexpr auto kLongestSpin = std::chrono::milliseconds(250);

}  // namespace

Peer::Peer(std::string name, const std::string& command, const Scenario& scenario,
           const Corpus& corpus, Path model, int threads)
    : name_(std::move(name)),
      scenario_(scenario),
      corpus_(corpus),
      model_(std::move(model)),
      threads_(threads),
      process_("the peer " + name_, command, scenario.timeout_seconds) {}

void Peer::warm_up() {
  about_ = process_.exchange({{"model", model_},
                              {"scenario", scenario_json(scenario_)},
                              {"threads", threads_},
                              {"documents", documents_of_next_step()}});
}

StepReport Peer::step() {
  const TrainingSpec& training = scenario_.training;
  const Json answer = process_.exchange(
      {{"lr", reference::learning_rate(training.optimizer, updates_, training.steps)},
       {"documents", documents_of_next_step()}});
  steps_ += 1;
  if (answer.contains("peak_resident_bytes") && answer["peak_resident_bytes"].is_number()) {
    peak_resident_bytes_ = answer["peak_resident_bytes"].get<int64_t>();
  }
  try {
    if (answer.at("loss").is_null()) return {};
    updates_ += 1;
    return {.loss = number_from_json(answer["loss"])};
  } catch (const std::exception&) {
    throw RunError("the peer {} answered {:.80}, and a step's answer needs a loss", name_,
                   to_text(answer));
  }
}

void Peer::rest() { std::this_thread::sleep_for(kLongestSpin); }

Json Peer::documents_of_next_step() const {
  Json documents = Json::array();
  for (const Document& document :
       reference::documents_of_step(scenario_.training, corpus_, steps_ + 1)) {
    documents.push_back({{"input_ids", document.input_ids}, {"labels", document.labels}});
    if (scenario_.training.objective.takes_rollouts()) {
      documents.back().update(
          {{"advantage", document.advantage}, {"old_log_probs", document.old_log_probs}});
    }
  }
  return documents;
}

}  // namespace twinstep

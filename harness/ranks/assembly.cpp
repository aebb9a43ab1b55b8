#include "harness/ranks/assembly.h"

#include "harness/faults/fault.h"
#include "harness/input/scenario/first_weights.h"
#include "harness/io/errors.h"
#include "harness/io/spelling.h"

namespace twinstep {

void require_known_fault(const Scenario& scenario) {
  if (scenario.fault.empty() || faults::find_fault(scenario.fault) != nullptr) return;
  std::vector<std::string> names;
  for (const faults::Fault& fault : faults::all_faults()) names.emplace_back(fault.name);
  throw InputError("there is no fault \"{}\"; did you mean {}? `repro --list` has them all",
                   scenario.fault, nearest_name(scenario.fault, names));
}

std::unique_ptr<optimized::RankTrainer> assemble_trainer(const Scenario& scenario,
                                                         const Corpus& corpus,
                                                         const std::optional<Path>& checkpoint,
                                                         optimized::Backend& backend,
                                                         optimized::Group& group,
                                                         std::function<void()> before_micro_batch) {
  const TrainingSpec& spec = scenario.training;
  const WeightSource first = first_weights(scenario);
  const optimized::Start start = checkpoint ? optimized::Checkpoint(*checkpoint).start()
                                            : optimized::Start{.state = {.weights = first}};
  faults::Assembly assembly{
      .spec = spec,
      .corpus = corpus,
      .first_weights = first,
      .backend = backend,
      .group = group,
      .start = start,
      .parts = standard_parts(spec, corpus, start.documents_taken(), backend, group.rank()),
      .size = scenario.fault_size};
  const faults::Fault* fault = faults::find_fault(scenario.fault);
  if (fault != nullptr && fault->install != nullptr) fault->install(assembly);
  faults::wrap(assembly.parts.model,
               [notify = std::move(before_micro_batch)](auto& model, auto&&... arguments) {
                 notify();
                 return model(std::forward<decltype(arguments)>(arguments)...);
               });
  return std::make_unique<optimized::RankTrainer>(spec, std::move(assembly.parts), assembly.start,
                                                  backend, group);
}

std::unique_ptr<optimized::CheckpointStore> assemble_store(const Scenario& scenario, Path folder,
                                                           Json identity) {
  const faults::Fault* fault = faults::find_fault(scenario.fault);
  if (fault != nullptr && fault->store != nullptr) {
    return fault->store(std::move(folder), std::move(identity));
  }
  return std::make_unique<optimized::CheckpointStore>(std::move(folder), std::move(identity));
}

}  // namespace twinstep

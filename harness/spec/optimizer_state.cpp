#include "harness/spec/optimizer_state.h"

namespace twinstep {

const TensorMap& OptimizerState::slot(const std::string& name) const {
  static const TensorMap kNone;
  const auto found = slots.find(name);
  return found == slots.end() ? kNone : found->second;
}

TensorMap OptimizerState::slots_of(const std::string& parameter) const {
  TensorMap own;
  for (const auto& [name, tensors] : slots) {
    if (tensors.contains(parameter)) own[name] = tensors.at(parameter);
  }
  return own;
}

void OptimizerState::set_slots_of(const std::string& parameter, const TensorMap& own) {
  for (const auto& [name, tensor] : own) slots[name][parameter] = tensor;
}

void OptimizerState::merge(OptimizerState other) {
  weights.merge(other.weights);
  for (auto& [name, tensors] : other.slots) slots[name].merge(tensors);
}

TensorMap OptimizerState::flattened() const {
  TensorMap tensors;
  add_with_prefix(tensors, "weights/", weights);
  for (const auto& [name, slot] : slots) add_with_prefix(tensors, name + "/", slot);
  return tensors;
}

OptimizerState OptimizerState::from_flattened(const TensorMap& tensors) {
  OptimizerState state;
  for (const auto& [key, tensor] : tensors) {
    const std::string part = key.substr(0, key.find('/'));
    (part == "weights" ? state.weights : state.slots[part])[key.substr(part.size() + 1)] = tensor;
  }
  return state;
}

}  // namespace twinstep

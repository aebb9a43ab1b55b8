#include "harness/input/scenario/training_config.h"

namespace twinstep {
namespace {

enum class TrainedAlgorithm : uint8_t { lamb, adamw };
constexpr auto names_of(TrainedAlgorithm) { return names("lamb", "adamw"); }

constexpr Range kAnyNumber{-1e30, 1e30, true, true, "that is finite"};
constexpr Range kRatioMargin{1e-6, 1e6, true, true, "from 0.000001 to 1000000"};

void read_shared_keys(Settings& table, const Range& eps, OptimizerSpec& spec) {
  spec.variant = table.choice<LambVariant>("variant").value_or(spec.variant);
  spec.lr = table.number("lr", kNotNegative).value_or(spec.lr);
  spec.schedule = table.choice<Schedule>("schedule").value_or(spec.schedule);
  spec.warmup_steps = table.integer("warmup_steps", 0, kMaxCount).value_or(spec.warmup_steps);
  spec.eps = table.number("eps", eps).value_or(spec.eps);
  spec.weight_decay = table.number("weight_decay", kNotNegative).value_or(spec.weight_decay);
  spec.no_decay = table.texts("no_decay");
  spec.clip_norm = table.number("clip_norm", kPositive);

  Settings betas = table.array("betas");
  if (!table.raw("betas").is_null() && betas.json().size() != 2) {
    table.expect("betas", "two numbers, such as [0.9, 0.999]");
  }
  spec.beta1 = betas.number("1", kBelowOne).value_or(spec.beta1);
  spec.beta2 = betas.number("2", kBelowOne).value_or(spec.beta2);
}

MuonSpec read_muon(Settings& table) {
  MuonSpec muon;
  muon.iterations = table.integer("ns_steps", 0, 100).value_or(muon.iterations);
  muon.rate = table.choice<MuonRate>("adjust_lr_fn").value_or(muon.rate);
  Settings given = table.array("ns_coefficients");
  if (given.json().empty()) return muon;
  if (given.json().size() != 3) table.expect("ns_coefficients", "three numbers");
  for (size_t i = 0; i < 3; ++i)
    muon.coefficients[i] = given.number(std::to_string(i + 1), kAnyNumber).value_or(0);
  return muon;
}

}  // namespace

ObjectiveSpec read_objective(Settings& table) {
  return {.weighting = table.choice<Weighting>("weighting").value_or(Weighting::token),
          .label_smoothing = table.number("label_smoothing", kBelowOne).value_or(0),
          .z_loss = table.number("z_loss", kNotNegative).value_or(0)};
}

ObjectiveSpec read_trained_objective(Settings& table) {
  ObjectiveSpec objective = read_objective(table);
  objective.loss = table.choice<Loss>("name").value_or(objective.loss);
  const auto epsilon = table.number("epsilon", kRatioMargin);
  const auto epsilon_high = table.number("epsilon_high", kRatioMargin);
  objective.epsilon = epsilon.value_or(objective.epsilon);
  objective.epsilon_high = epsilon_high.value_or(objective.epsilon);
  if (!objective.takes_rollouts() && (epsilon || epsilon_high))
    table.fail(epsilon ? "epsilon" : "epsilon_high", "needs loss.name = \"policy_gradient\"");
  if (objective.takes_rollouts() && (objective.label_smoothing > 0 || objective.z_loss > 0)) {
    table.fail(objective.z_loss > 0 ? "z_loss" : "label_smoothing",
               "is for cross-entropy, and loss.name is \"policy_gradient\"; remove it");
  }
  return objective;
}

LossScaleSpec read_loss_scale(Settings& table) {
  LossScaleSpec scale;
  scale.initial = table.number("initial_scale", kPositive).value_or(scale.initial);
  scale.growth_interval =
      table.integer("growth_interval", 1, kMaxCount).value_or(scale.growth_interval);
  return scale;
}

OptimizerSpec read_optimizer(Settings& table) {
  OptimizerSpec spec;
  if (table.choice<TrainedAlgorithm>("name") == TrainedAlgorithm::adamw)
    spec.algorithm = Algorithm::adamw;
  read_shared_keys(table, kPositive, spec);
  return spec;
}

OptimizerSpec read_recorded_optimizer(Settings& table) {
  OptimizerSpec spec;
  spec.algorithm = table.choice<Algorithm>("name").value_or(spec.algorithm);
  read_shared_keys(table, kNotNegative, spec);
  spec.momentum = {.factor = table.number("momentum", kNotNegative).value_or(0),
                   .dampening = table.number("dampening", kAnyNumber).value_or(0),
                   .nesterov = table.boolean("nesterov").value_or(false)};
  spec.muon = read_muon(table);
  AdafactorSpec& adafactor = spec.adafactor;
  adafactor.beta2_decay = table.number("beta2_decay", kAnyNumber).value_or(adafactor.beta2_decay);
  adafactor.largest_rms = table.number("largest_rms", kPositive).value_or(adafactor.largest_rms);
  adafactor.least_weight_rms = table.number("least_weight_rms", kNotNegative);
  return spec;
}

Json objective_json(const ObjectiveSpec& objective) {
  Json json{{"weighting", name_of(objective.weighting)}};
  if (objective.label_smoothing > 0) json["label_smoothing"] = objective.label_smoothing;
  if (objective.z_loss > 0) json["z_loss"] = objective.z_loss;
  if (objective.takes_rollouts()) {
    json.update({{"name", name_of(objective.loss)},
                 {"epsilon", objective.epsilon},
                 {"epsilon_high", objective.epsilon_high}});
  }
  return json;
}

Json loss_json(const TrainingSpec& training) {
  Json json = objective_json(training.objective);
  json["initial_scale"] = training.loss_scale.initial;
  json["growth_interval"] = training.loss_scale.growth_interval;
  return json;
}

Json optimizer_json(const OptimizerSpec& optimizer) {
  Json json{{"name", name_of(optimizer.algorithm)},
            {"variant", name_of(optimizer.variant)},
            {"lr", optimizer.lr},
            {"schedule", name_of(optimizer.schedule)},
            {"warmup_steps", optimizer.warmup_steps},
            {"betas", {optimizer.beta1, optimizer.beta2}},
            {"eps", optimizer.eps},
            {"weight_decay", optimizer.weight_decay},
            {"no_decay", optimizer.no_decay}};
  if (optimizer.clip_norm) json["clip_norm"] = *optimizer.clip_norm;
  return json;
}

}  // namespace twinstep

#include "harness/input/scenario/training_config.h"

namespace twinstep {

LossSpec read_loss(Settings& table) {
  LossSpec loss;
  loss.weighting = table.choice<Weighting>("weighting").value_or(loss.weighting);
  loss.initial_scale = table.number("initial_scale", kPositive).value_or(loss.initial_scale);
  loss.growth_interval =
      table.integer("growth_interval", 1, kMaxCount).value_or(loss.growth_interval);
  return loss;
}

OptimizerSpec read_optimizer(Settings& table) {
  OptimizerSpec spec;
  spec.algorithm = table.choice<Algorithm>("name").value_or(spec.algorithm);
  spec.variant = table.choice<LambVariant>("variant").value_or(spec.variant);
  spec.lr = table.number("lr", kNotNegative).value_or(spec.lr);
  spec.schedule = table.choice<Schedule>("schedule").value_or(spec.schedule);
  spec.warmup_steps = table.integer("warmup_steps", 0, kMaxCount).value_or(spec.warmup_steps);
  spec.eps = table.number("eps", kPositive).value_or(spec.eps);
  spec.weight_decay = table.number("weight_decay", kNotNegative).value_or(spec.weight_decay);
  spec.no_decay = table.texts("no_decay");
  spec.clip_norm = table.number("clip_norm", kPositive);

  Settings betas = table.array("betas");
  if (!table.raw("betas").is_null() && betas.json().size() != 2) {
    table.expect("betas", "two numbers, such as [0.9, 0.999]");
  }
  spec.beta1 = betas.number("1", kBelowOne).value_or(spec.beta1);
  spec.beta2 = betas.number("2", kBelowOne).value_or(spec.beta2);
  return spec;
}

Json loss_json(const LossSpec& loss) {
  return {{"weighting", name_of(loss.weighting)},
          {"initial_scale", loss.initial_scale},
          {"growth_interval", loss.growth_interval}};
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

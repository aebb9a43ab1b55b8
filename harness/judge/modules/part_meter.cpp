#include "harness/judge/modules/part_meter.h"

#include "harness/judge/modules/head_meter.h"
#include "harness/judge/modules/module_check.h"
#include "harness/judge/modules/operations.h"
#include "harness/judge/noise/allowance.h"
#include "harness/replay/blockwise.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <ranges>

namespace twinstep {
namespace {

constexpr int kNudgedSamples = 6;

/// What one way of computing makes of an operation.
struct OperationResult {
  at::Tensor output;
  at::Tensor input_gradient;
  TensorMap parameter_gradients;
};

at::Tensor row_norms(const at::Tensor& x) { return at::linalg_vector_norm(x, 2, {-1}); }

// What is left where terms cancel has the few directions of those terms, as the truth has. So
// unlike noise that points every way, all of it may lie along the truth.
void add_floor(ModuleMeasure& measure, double floor) {
  measure.noise += floor;
  if (measure.size > 0) measure.scale_noise = std::max(measure.scale_noise, floor / measure.size);
}

/// The reference in fp64, and then as it is run for samples of the noise.
using Ways = std::vector<std::pair<at::ScalarType, reference::Model>>;

Ways ways_to_compute(const TrainingSpec& spec, const TensorMap& weights) {
  const at::ScalarType working = dtype_of(spec.precision);
  reference::Arithmetic mixed{.dtype = at::kFloat};
  if (working != at::kFloat)
    mixed.round_operand = [working](const at::Tensor& x) { return x.to(working).to(at::kFloat); };
  Ways ways;
  for (reference::Arithmetic each :
       {reference::Arithmetic{}, mixed, reference::Arithmetic{.dtype = working, .fused = true}}) {
    each.most_scores = kValuesAtOnce;
    ways.emplace_back(each.dtype, reference::Model(spec.model, weights, each));
  }
  return ways;
}

/// A block before and after attention. Where it goes on with only the rows that have a target,
/// each half gets what it shares with the other in its own rows.
std::array<TappedPart, 2> halves_of(const TappedPart& part) {
  TappedPart early = part;
  TappedPart late = part;
  const auto middle = part.gradients.find(Point::middle);
  if (middle == part.gradients.end() || middle->second.size(0) == part.rows.ids.numel())
    return {early, late};
  const at::Tensor& rows = part.rows.targets;
  for (at::Tensor* each : {&late.values[Point::input], &late.values[Point::attended],
                           &late.gradients[Point::attended]})
    *each = each->index_select(0, rows);
  // The other rows must count as zeros, whatever the trainer has there.
  for (const Point point : {Point::middle, Point::attended}) {
    const at::Tensor& own = late.gradients[point];
    early.gradients[point] =
        own.new_zeros({part.rows.ids.numel(), own.size(1)}).index_copy_(0, rows, own);
  }
  late.rows.places = part.rows.places.index_select(1, rows);
  return {early, late};
}

class PartMeter {
 public:
  PartMeter(const TrainingSpec& spec, const TappedPart& part, Ways& ways)
      : objective_(spec.objective), part_(part), working_(dtype_of(spec.precision)), ways_(ways) {}

  // In a few tokens a few roundings decide attention's error, so a failure there gets more samples.
  void add(const Operation& operation, PartMeasures& measures) {
    std::vector<OperationResult> results;  // the truth, then samples of the noise
    for (auto& [dtype, model] : ways_) {
      const bool rounds_inside = operation.attends || operation.has_bias;
      if (results.size() < 2 || rounds_inside) results.push_back(run(operation, dtype, model));
    }
    PartMeasures own = measures_of(operation, results);
    const auto passes = [](const ModuleMeasure& each) { return compare_module(each).passes(); };
    if (operation.attends &&
        !(std::ranges::all_of(own.forward, passes) && std::ranges::all_of(own.backward, passes))) {
      for (int sample = 1; sample <= kNudgedSamples; ++sample) {
        auto& [dtype, model] = ways_[1 + sample % 2];
        results.push_back(run(operation, dtype, model, sample));
      }
      own = measures_of(operation, results);
    }
    measures.forward.insert(measures.forward.end(), own.forward.begin(), own.forward.end());
    measures.backward.insert(measures.backward.begin(), own.backward.begin(), own.backward.end());
  }

 private:
  PartMeasures measures_of(const Operation& operation,
                           const std::vector<OperationResult>& results) const {
    PartMeasures measures;
    const auto of_each = [&](const auto& choose) {
      std::vector<at::Tensor> tensors;
      std::ranges::transform(results, std::back_inserter(tensors), choose);
      return tensors;
    };
    if (!operation.is_loss) {
      for (const Columns& each : operation.outputs) {
        measures.forward.push_back(measure(
            {.module = each.module, .quantity = each.quantity},
            each.of(part_.values.at(operation.out)),
            of_each([&](const OperationResult& result) { return each.of(result.output); })));
      }
      add_recomputation(operation, measures);
    }

    std::vector<ModuleMeasure>& backward = measures.backward;
    for (const auto& [name, truth] : results[0].parameter_gradients) {
      ModuleMeasure& each = backward.emplace_back(
          measure({.module = operation.out == Point::logits ? operation.module : parent_of(name),
                   .direction = Direction::backward,
                   .quantity = "parameter's gradient",
                   .tensor = name},
                  part_.added.at(name), of_each([&](const OperationResult& result) {
                    return result.parameter_gradients.at(name);
                  })));
      // Of adding to the sum so far, and of the terms that cancel where it is zero in theory.
      add_floor(each, chain_roundoff(at::kFloat) * part_.total);
    }
    if (operation.in)
      add_input_gradient(operation, *operation.in, of_each(&OperationResult::input_gradient),
                         backward);
    if (const auto after = part_.gradients_afterwards.find(operation.out);
        after != part_.gradients_afterwards.end()) {
      backward.push_back(measure({.module = operation.module,
                                  .direction = Direction::backward,
                                  .method = Method::first_pass,
                                  .quantity = "output's gradient"},
                                 after->second, {part_.gradients.at(operation.out)}));
    }
    return measures;
  }

  // Off by up to one rounding, as its own digits and the sample's number decide.
  at::Tensor nudged(const at::Tensor& x, int sample) const {
    if (sample == 0) return x;
    const at::Tensor wide = x.to(at::kDouble);
    return wide *
           (1 + unit_roundoff(working_) * (std::get<0>(wide.frexp()) * (1e6 * sample)).sin());
  }

  OperationResult run(const Operation& operation, at::ScalarType dtype, reference::Model& model,
                      int sample = 0) const {
    at::Tensor x;
    if (operation.in)
      x = nudged(part_.values.at(*operation.in), sample).to(dtype).detach().requires_grad_();
    const at::Tensor y = operation.apply(model, x);
    y.backward(
        nudged(operation.is_loss ? part_.rows.weights : part_.gradients.at(operation.out), sample)
            .to(dtype));
    OperationResult result{.output = y.detach(), .input_gradient = operation.in ? x.grad() : x};
    for (const auto& [name, leaf] : model.weights()) {
      if (leaf.grad().defined())
        result.parameter_gradients[name] = std::exchange(leaf.mutable_grad(), {});
    }
    return result;
  }

  void add_recomputation(const Operation& operation, PartMeasures& measures) const {
    const auto again = part_.recomputed.find(operation.out);
    if (again == part_.recomputed.end()) return;
    measures.forward.push_back(
        measure({.module = operation.module, .method = Method::first_pass, .quantity = "output"},
                again->second, {part_.values.at(operation.out)}));
  }

  void add_input_gradient(const Operation& operation, Point in,
                          const std::vector<at::Tensor>& results,
                          std::vector<ModuleMeasure>& measures) const {
    const at::Tensor& total = part_.gradients.at(in);
    const at::Tensor found =
        operation.beside ? total.to(at::kDouble) - part_.gradients.at(*operation.beside) : total;
    // What cancels in one piece of it, or was added to the stream, is rounded as the whole is.
    const at::Tensor rounding = (operation.is_loss ? cross_entropy_weights(objective_, part_).abs()
                                                   : row_norms(total.to(at::kDouble))) *
                                chain_roundoff(at::kFloat);
    for (const Columns& columns : operation.inputs) {
      std::vector<at::Tensor> own;
      own.reserve(results.size());
      for (const at::Tensor& each : results) own.push_back(columns.of(each));
      ModuleMeasure& each = measures.emplace_back(measure({.module = columns.module,
                                                           .direction = Direction::backward,
                                                           .quantity = columns.quantity},
                                                          columns.of(found), own));
      each.tokens[static_cast<int>(TokenRow::noise)].add_(rounding);
      add_floor(each, rounding.norm().item<double>());
    }
  }

  // `results` are the truth, and then the samples of the noise.
  ModuleMeasure measure(ModuleMeasure measure, const at::Tensor& found,
                        const std::vector<at::Tensor>& results) const {
    const at::Tensor truth = results[0].to(at::kDouble);
    const at::Tensor sizes = row_norms(truth);
    measure.size = sizes.norm().item<double>();
    const auto distances = [&](const at::Tensor& x, double& along) {
      const at::Tensor difference = x.to(at::kDouble) - truth;
      if (measure.size > 0)
        along = (difference * truth).sum().item<double>() / (measure.size * measure.size);
      return row_norms(difference);
    };
    const at::Tensor errors = distances(found, measure.scale_error);
    at::Tensor noise = at::zeros_like(errors);
    for (const at::Tensor& each : results | std::views::drop(1)) {
      double along = 0;
      // A sample that overflows where the trainer did not decides nothing.
      noise = noise.maximum(distances(each.to(found.scalar_type()), along).nan_to_num(1e30, 1e30));
      measure.scale_noise = std::fmax(measure.scale_noise, std::abs(along));
    }
    measure.error = errors.norm().item<double>();
    measure.noise = noise.norm().item<double>();
    measure.roundoff = chain_roundoff(working_);
    if (measure.tensor.empty())
      measure.tokens = at::cat({at::stack({errors, noise, sizes}), part_.rows.places});
    return measure;
  }

  const ObjectiveSpec& objective_;
  const TappedPart& part_;
  at::ScalarType working_;
  Ways& ways_;
};

}  // namespace

PartMeasures measure_part(const TrainingSpec& spec, const TappedPart& part) {
  const at::AutoGradMode with_graph(true);
  Ways ways = ways_to_compute(spec, part.weights);
  PartMeasures measures;
  const auto [early, late] = halves_of(part);
  for (const Operation& each : operations_of(spec, early, late))
    PartMeter(spec, each.is_late ? late : early, ways).add(each, measures);
  return measures;
}

}  // namespace twinstep

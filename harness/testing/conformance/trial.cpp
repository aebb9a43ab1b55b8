#include "harness/testing/conformance/trial.h"

#include "harness/judge/noise/allowance.h"
#include "optimized/model/activation_plan.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <c10/util/hash.h>
#include <fmt/format.h>

namespace twinstep::testing {
namespace {

constexpr int64_t kGuardElements = 64;  // on each side; a multiple of any alignment

}  // namespace

at::Tensor exact(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return tensor.detach().to(at::kCPU, at::kDouble, /*non_blocking=*/false, /*copy=*/true);
}

Trial::Trial(optimized::Backend& backend, const TrainingSpec& spec)
    : backend(backend),
      kernels(backend.kernels()),
      precision(spec.precision),
      working(dtype_of(spec.precision)),
      activations(optimized::ActivationPlan(spec).activations()),
      roundoff(unit_roundoff(working)) {}

void Trial::begin(std::string name, int64_t misalignment) {
  check_guards();
  name_ = fmt::format("{} in {}, misaligned by {}", name, name_of(precision), misalignment);
  misalignment_ = misalignment;
}

at::Tensor Trial::place(const at::Tensor& values, at::ScalarType dtype, int64_t stride) {
  const int64_t size = stride > 0 ? values.size(0) * stride : values.numel();
  const at::Tensor buffer =
      backend.allocate(size + misalignment_ + 2 * kGuardElements, dtype, optimized::Place::device);
  const at::Tensor inside = buffer.narrow(0, kGuardElements + misalignment_, size);
  const at::Tensor operand =
      stride > 0 ? inside.view({values.size(0), stride}).narrow(1, 0, values.size(1))
                 : inside.view(values.sizes());
  if (at::isFloatingType(dtype)) placed_.push_back({buffer.fill_(NAN), operand});
  return operand.copy_(values.detach());
}

at::Tensor Trial::normal(at::IntArrayRef shape) {
  return at::randn(shape, at::detail::createCPUGenerator(random_()), at::kDouble);
}

at::Tensor Trial::blank(at::IntArrayRef shape, at::ScalarType dtype, int64_t stride) {
  return place(at::full(shape, NAN), dtype, stride);
}

std::vector<int64_t> Trial::indices(int64_t count, int64_t limit) {
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = static_cast<int64_t>(random_() % limit);
  return values;
}

void Trial::expect(const std::string& what, const at::Tensor& result, const at::Tensor& truth,
                   double slack) {
  const at::Tensor got = exact(result).contiguous();
  const at::Tensor wanted = truth.detach();
  if (got.sizes() != wanted.sizes()) {
    problems_ += fmt::format("{}: {} has the wrong shape\n", name_, what);
    return;
  }
  const std::string_view bits(static_cast<const char*>(got.const_data_ptr()), got.nbytes());
  digest_ = c10::hash_combine(digest_, std::hash<std::string_view>()(bits));

  const double relative = unit_roundoff(result.scalar_type()) + 64 * unit_roundoff(at::kFloat);
  const double subnormal = result.dtype() == at::kHalf ? 0x1p-24 : 0;
  const at::Tensor wrong =
      ((got - wanted).abs() <= relative * wanted.abs() + slack + subnormal).logical_not();
  if (!wrong.any().item<bool>()) return;
  const auto first = wrong.flatten().nonzero()[0].item<int64_t>();
  problems_ +=
      fmt::format("{}: element {} of {} is {}, and should be {}\n", name_, first, what,
                  got.flatten()[first].item<double>(), wanted.flatten()[first].item<double>());
}

void Trial::check_guards() {
  for (const auto& [buffer, operand] : std::exchange(placed_, {})) {
    operand.fill_(NAN);
    if (!buffer.isnan().all().item<bool>()) problems_ += name_ + ": it wrote beside an operand\n";
  }
}

std::string Trial::problems() {
  check_guards();
  return problems_;
}

}  // namespace twinstep::testing

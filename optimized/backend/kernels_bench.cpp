// The model's kernels, at the sizes of a 20M-parameter Llama's micro-batch. A GPU gets 16 times
// the rows.

#include "harness/testing/benchmarks.h"
#include "optimized/backend/cpu/matmul.h"
#include "optimized/backend/path_groups.h"

#include <ATen/ops/tensor.h>

namespace twinstep::testing {
namespace {

using namespace twinstep::optimized;

constexpr int64_t kHidden = 512;
constexpr int64_t kInner = 1408;
constexpr int64_t kVocabulary = 16384;

bool is_gpu(const BackendPtr& backend) { return backend->memory_use().has_value(); }
int64_t rows_for(const BackendPtr& backend) { return is_gpu(backend) ? 16384 : 1024; }
at::ScalarType activations_for(const BackendPtr& backend, at::ScalarType working) {
  return is_gpu(backend) ? working : at::kFloat;
}

at::Tensor random_matrix(Backend& backend, int64_t rows, int64_t columns,
                         at::ScalarType dtype = at::kFloat) {
  return backend.allocate(rows * columns, dtype, Place::device)
      .uniform_(0, 1)
      .view({rows, columns});
}

Work moving(std::initializer_list<at::Tensor> tensors) {
  Work work;
  for (const at::Tensor& each : tensors) work.bytes += static_cast<double>(each.nbytes());
  return work;
}

// Its three products: forward, the input's gradient, the weight's gradient.
void linear_layer(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const int64_t rows = rows_for(backend);
  const at::Tensor x = random_matrix(*backend, rows, kHidden, dtype);
  const at::Tensor weight = random_matrix(*backend, 2 * kInner, kHidden, dtype);
  const at::Tensor d_y = random_matrix(*backend, rows, 2 * kInner, dtype);
  const at::Tensor y = random_matrix(*backend, rows, 2 * kInner, activations_for(backend, dtype));
  const at::Tensor d_x = random_matrix(*backend, rows, kHidden, y.scalar_type());
  const at::Tensor d_weight = random_matrix(*backend, 2 * kInner, kHidden);
  const auto products = [&] {
    backend->kernels().matmul(y, x, weight.t(), /*accumulate=*/false);
    backend->kernels().matmul(d_x, d_y, weight, /*accumulate=*/false);
    backend->kernels().matmul(d_weight, d_y.t(), x, /*accumulate=*/true);
  };
  measure(state, {.flops = static_cast<double>(6 * rows * kHidden * 2 * kInner)}, products,
          backend.get());
}

// Forward and backward, on documents of state.range(0) tokens. The FLOPs are the needed ones.
void attention(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const HeadShape shape{.heads = 8, .kv_heads = 4, .head_dim = 64};
  const int64_t length = state.range(0);
  const int64_t rows = std::max(rows_for(backend), length);
  const auto activations = [&](int64_t width) {
    return random_matrix(*backend, rows, width, activations_for(backend, dtype));
  };
  std::vector<int64_t> bounds;
  for (int64_t row = 0; row <= rows; row += length) bounds.push_back(row);
  const std::vector<Branch> branches = branches_of(bounds);
  std::vector<PathGroup> groups = path_groups(branches);
  groups[0].query_bounds = groups[0].key_bounds =
      backend->allocate(std::ssize(bounds), at::kInt, Place::device).copy_(groups[0].key_bounds);
  Attention tensors{.shape = shape,
                    .scale = 0.125,
                    .branches = branches,
                    .groups = groups,
                    .working = dtype,
                    .qkv = activations(shape.qkv_width()),
                    .output = activations(shape.query_width()),
                    .log_sums = random_matrix(*backend, shape.heads, rows)};
  const at::Tensor d_output = activations(shape.query_width());
  const at::Tensor d_qkv = activations(shape.qkv_width());
  const auto both_ways = [&] {
    backend->kernels().attend(tensors);
    backend->kernels().attend_backward(tensors, d_output, d_qkv);
  };
  const auto flops = static_cast<double>(6 * rows * (length + 1) * shape.query_width());
  measure(state, {.flops = flops}, both_ways, backend.get());
}

Norm random_norm(const BackendPtr& backend, at::ScalarType dtype) {
  return {.input = random_matrix(*backend, rows_for(backend), kHidden),
          .statistics = random_matrix(*backend, rows_for(backend), 2),
          .gain_w = random_matrix(*backend, 1, kHidden, dtype).flatten(),
          .eps = 1e-6};
}

void rms_norm(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const Norm norm = random_norm(backend, dtype);
  const at::Tensor out = norm.input.to(dtype, /*non_blocking=*/false, /*copy=*/true);
  measure(
      state, moving({norm.input, out}), [&] { backend->kernels().norm(norm, {}, out); },
      backend.get());
}

void rms_norm_backward(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const Norm norm = random_norm(backend, dtype);
  const NormGradients d{
      .out = random_matrix(*backend, rows_for(backend), kHidden, activations_for(backend, dtype)),
      .input = norm.input.clone(),
      .accumulate = true,
      .gain = random_matrix(*backend, 1, kHidden).flatten()};
  measure(
      state, moving({norm.input, d.out, d.input, d.input}),
      [&] { backend->kernels().norm_backward(norm, d); }, backend.get());
}

void swiglu(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const int64_t rows = rows_for(backend);
  const at::Tensor input =
      random_matrix(*backend, rows, 2 * kInner, activations_for(backend, dtype));
  const at::Tensor out = random_matrix(*backend, rows, kInner, dtype);
  measure(
      state, moving({input, out}),
      [&] { backend->kernels().activate(Activation::silu, input, out); }, backend.get());
}

// With its gradient.
void loss(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const int64_t rows = rows_for(backend) / 2;
  const at::Tensor logits =
      random_matrix(*backend, rows, kVocabulary, activations_for(backend, dtype));
  const at::Tensor d_logits = random_matrix(*backend, rows, kVocabulary, dtype);
  const at::Tensor weights = random_matrix(*backend, 1, rows).flatten();
  const at::Tensor losses = weights.clone();
  const at::Tensor targets = weights.mul(kVocabulary - 1).to(at::kLong);
  measure(
      state, moving({logits, d_logits}),
      [&] { backend->kernels().loss({}, logits, {targets, weights}, losses, d_logits); },
      backend.get());
}

}  // namespace

void add_kernel_cases() {
  auto backends = devices();
  backends["plain"] = std::make_shared<CpuBackend>(
      TrainingSpec{.matmul = MatmulLibrary::libtorch, .fused_kernels = false});
  auto libraries = backends;
  libraries["cpu"] = std::make_shared<CpuBackend>(TrainingSpec{.matmul = MatmulLibrary::highway});
  if (has_onednn()) {
    libraries["onednn"] =
        std::make_shared<CpuBackend>(TrainingSpec{.matmul = MatmulLibrary::onednn});
  }
  const auto add = [](const char* operation, const auto& function, const auto& implementations,
                      const std::vector<int64_t>& arguments = {}) {
    for (const Precision precision : {Precision::fp32, Precision::bf16}) {
      for (const auto& [name, backend] : implementations) {
        auto* added = add_case(fmt::format("{}/{}/{}", operation, name, name_of(precision)),
                               function, backend, dtype_of(precision));
        for (const int64_t argument : arguments) added->Arg(argument);
      }
    }
  };
  add("linear_layer", &linear_layer, libraries);
  add("attention", &attention, backends, {64, 512, 4096});
  add("rms_norm", &rms_norm, backends);
  add("rms_norm_backward", &rms_norm_backward, backends);
  add("swiglu", &swiglu, backends);
  add("loss", &loss, backends);
}

}  // namespace twinstep::testing

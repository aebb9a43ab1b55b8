// The model's kernels, at the sizes of a 20M-parameter Llama's micro-batch.

#include "harness/testing/benchmarks.h"
#include "optimized/backend/cpu/matmul.h"

namespace twinstep::testing {
namespace {

using namespace twinstep::optimized;

constexpr int64_t kRows = 1024;
constexpr int64_t kHidden = 512;
constexpr int64_t kInner = 1408;
constexpr int64_t kVocabulary = 16384;

at::Tensor random_matrix(Backend& backend, int64_t rows, int64_t columns,
                         at::ScalarType dtype = at::kFloat) {
  return backend.allocate(rows * columns, dtype, Place::device)
      .uniform_(0, 1)
      .view({rows, columns});
}

Work moving(const at::Tensor& in, const at::Tensor& out) {
  return {.bytes = static_cast<double>(in.nbytes() + out.nbytes())};
}

// Its three products: forward, the input's gradient, the weight's gradient.
void linear_layer(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const at::Tensor x = random_matrix(*backend, kRows, kHidden, dtype);
  const at::Tensor weight = random_matrix(*backend, 2 * kInner, kHidden, dtype);
  const at::Tensor d_y = random_matrix(*backend, kRows, 2 * kInner, dtype);
  const at::Tensor y = random_matrix(*backend, kRows, 2 * kInner);
  const at::Tensor d_x = random_matrix(*backend, kRows, kHidden);
  const at::Tensor d_weight = random_matrix(*backend, 2 * kInner, kHidden);
  const auto products = [&] {
    backend->kernels().matmul(y, x, weight.t(), /*accumulate=*/false);
    backend->kernels().matmul(d_x, d_y, weight, /*accumulate=*/false);
    backend->kernels().matmul(d_weight, d_y.t(), x, /*accumulate=*/true);
  };
  measure(state, {.flops = 6.0 * kRows * kHidden * 2 * kInner}, products, backend.get());
}

// Forward and backward, on documents of state.range(0) tokens. The FLOPs are the needed ones.
void attention(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const HeadShape shape{.heads = 8, .kv_heads = 4, .head_dim = 64};
  const int64_t length = state.range(0);
  const int64_t rows = std::max(kRows, length);
  std::vector<int64_t> bounds;
  for (int64_t row = 0; row <= rows; row += length) bounds.push_back(row);
  Attention tensors{.shape = shape,
                    .scale = 0.125,
                    .bounds = bounds,
                    .working = dtype,
                    .qkv = random_matrix(*backend, rows, shape.qkv_width()),
                    .output = random_matrix(*backend, rows, shape.query_width()),
                    .log_sums = random_matrix(*backend, shape.heads, rows)};
  const at::Tensor d_output = random_matrix(*backend, rows, shape.query_width());
  const at::Tensor d_qkv = random_matrix(*backend, rows, shape.qkv_width());
  const auto both_ways = [&] {
    backend->kernels().attend(tensors);
    backend->kernels().attend_backward(tensors, d_output, d_qkv);
  };
  const auto flops = static_cast<double>(6 * rows * (length + 1) * shape.query_width());
  measure(state, {.flops = flops}, both_ways, backend.get());
}

void rms_norm(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const Norm norm{random_matrix(*backend, kRows, kHidden), random_matrix(*backend, kRows, 2),
                  random_matrix(*backend, 1, kHidden).flatten()};
  const at::Tensor out = random_matrix(*backend, kRows, kHidden, dtype);
  measure(
      state, moving(norm.input, out), [&] { backend->kernels().norm(norm, 1e-6, out); },
      backend.get());
}

void swiglu(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const at::Tensor input = random_matrix(*backend, kRows, 2 * kInner);
  const at::Tensor out = random_matrix(*backend, kRows, kInner, dtype);
  measure(
      state, moving(input, out), [&] { backend->kernels().activate(Activation::silu, input, out); },
      backend.get());
}

// With its gradient.
void loss(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const at::Tensor logits = random_matrix(*backend, kRows / 2, kVocabulary);
  const at::Tensor d_logits = random_matrix(*backend, kRows / 2, kVocabulary, dtype);
  const at::Tensor weights = random_matrix(*backend, 1, kRows / 2).flatten();
  const at::Tensor losses = weights.clone();
  const at::Tensor targets = weights.mul(kVocabulary - 1).to(at::kLong);
  measure(
      state, moving(logits, d_logits),
      [&] { backend->kernels().cross_entropy({}, logits, targets, weights, losses, d_logits); },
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
  add("swiglu", &swiglu, backends);
  add("loss", &loss, backends);
}

}  // namespace twinstep::testing

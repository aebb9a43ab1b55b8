// Google Benchmark cases for the optimized trainer's kernels: build/cpu/twinstep_benchmarks.

#include "optimized/backend/cpu/cpu_backend.h"
#include "optimized/backend/cpu/matmul.h"
#include "optimized/backend/cuda/cuda.h"
#include "optimized/optimizer/update_rule.h"
#include "optimized/packing/best_fit.h"

#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <random>

namespace twinstep::optimized {
namespace {

// The sizes of a 20M-parameter Llama's micro-batch.
constexpr int64_t kRows = 1024;
constexpr int64_t kHidden = 512;
constexpr int64_t kInner = 1408;
constexpr int64_t kVocabulary = 16384;

using BackendPtr = std::shared_ptr<Backend>;

at::Tensor random_matrix(Backend& backend, int64_t rows, int64_t columns,
                         at::ScalarType dtype = at::kFloat) {
  return backend.allocate(rows * columns, dtype, Place::device)
      .uniform_(0, 1)
      .view({rows, columns});
}

/// Times `body` until the device is done. Reports the FLOP/s that the kernels tally, or bytes/s.
void measure(benchmark::State& state, Backend& backend, size_t bytes,
             const std::function<void()>& body) {
  body();
  backend.kernels().take_executed();
  for ([[maybe_unused]] const auto iteration : state) {
    body();
    backend.compute().record()->synchronize();
  }
  const double flops = backend.kernels().take_executed().approximate();
  if (flops > 0) state.counters["FLOP/s"] = {flops, benchmark::Counter::kIsRate};
  if (bytes > 0) state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(bytes));
}

// A linear layer's three products: forward, the input's gradient, the weight's gradient.
void linear_layer(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const at::Tensor x = random_matrix(*backend, kRows, kHidden, dtype);
  const at::Tensor weight = random_matrix(*backend, 2 * kInner, kHidden, dtype);
  const at::Tensor d_y = random_matrix(*backend, kRows, 2 * kInner, dtype);
  const at::Tensor y = random_matrix(*backend, kRows, 2 * kInner);
  const at::Tensor d_x = random_matrix(*backend, kRows, kHidden);
  const at::Tensor d_weight = random_matrix(*backend, 2 * kInner, kHidden);
  measure(state, *backend, 0, [&] {
    backend->kernels().matmul(y, x, weight.t(), /*accumulate=*/false);
    backend->kernels().matmul(d_x, d_y, weight, /*accumulate=*/false);
    backend->kernels().matmul(d_weight, d_y.t(), x, /*accumulate=*/true);
  });
}

// Forward and backward, on documents of state.range(0) tokens.
void attention(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const HeadShape shape{.heads = 8, .kv_heads = 4, .head_dim = 64};
  const int64_t rows = std::max(kRows, state.range(0));
  std::vector<int64_t> bounds;
  for (int64_t row = 0; row <= rows; row += state.range(0)) bounds.push_back(row);
  Attention tensors{shape,
                    bounds,
                    dtype,
                    random_matrix(*backend, rows, shape.qkv_width()),
                    random_matrix(*backend, rows, shape.query_width()),
                    random_matrix(*backend, shape.heads, rows)};
  const at::Tensor d_output = random_matrix(*backend, rows, shape.query_width());
  const at::Tensor d_qkv = random_matrix(*backend, rows, shape.qkv_width());

  measure(state, *backend, 0, [&] {
    backend->kernels().attend(tensors);
    backend->kernels().attend_backward(tensors, d_output, d_qkv);
  });
}

void rms_norm(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const Norm norm{random_matrix(*backend, kRows, kHidden), random_matrix(*backend, kRows, 2),
                  random_matrix(*backend, 1, kHidden, dtype).flatten()};
  const at::Tensor out = random_matrix(*backend, kRows, kHidden, dtype);
  measure(state, *backend, norm.input.nbytes() + out.nbytes(),
          [&] { backend->kernels().norm(norm, 1e-6, out); });
}

void swiglu(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const at::Tensor input = random_matrix(*backend, kRows, 2 * kInner);
  const at::Tensor out = random_matrix(*backend, kRows, kInner, dtype);
  measure(state, *backend, input.nbytes() + out.nbytes(),
          [&] { backend->kernels().activate(Activation::swiglu, input, out); });
}

void cross_entropy(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  const at::Tensor logits = random_matrix(*backend, kRows / 2, kVocabulary);
  const at::Tensor d_logits = random_matrix(*backend, kRows / 2, kVocabulary, dtype);
  const at::Tensor weights = random_matrix(*backend, 1, kRows / 2).flatten();
  const at::Tensor losses = weights.clone();
  const at::Tensor targets = weights.mul(kVocabulary - 1).to(at::kLong);
  measure(state, *backend, logits.nbytes() + d_logits.nbytes(),
          [&] { backend->kernels().cross_entropy(logits, targets, weights, losses, d_logits); });
}

// Both passes over 20M parameters: 4 + 3 floats read, 2 + 1 written, and the working weights.
void lamb(benchmark::State& state, const BackendPtr& backend, at::ScalarType dtype) {
  constexpr int64_t kSize = 20'000'000;
  const at::Tensor buffers = random_matrix(*backend, 4, kSize);
  const at::Tensor working = random_matrix(*backend, 1, dtype == at::kFloat ? 0 : kSize, dtype);
  const auto row = [&](int64_t i) { return buffers[i].data_ptr<float>(); };
  const std::array slices{StepSlice{row(0), row(1), row(2), row(3),
                                    dtype == at::kFloat ? nullptr : working.data_ptr(), kSize,
                                    0.01F, 1e-5F}};
  const StepCoefficients coefficients = UpdateRule({}, 10, 1e-3, 1, 1).coefficients();
  StepKernels& kernels = backend->step_kernels(Place::device);
  measure(state, *backend, 10 * sizeof(float) * kSize + working.nbytes(), [&] {
    benchmark::DoNotOptimize(kernels.advance_moments(slices, coefficients));
    kernels.apply(slices, coefficients, precision_of(dtype));
  });
}

void packer(benchmark::State& state) {
  std::mt19937_64 random(1);
  std::vector<int64_t> lengths(state.range(0));
  for (int64_t& length : lengths) length = 1 + static_cast<int64_t>(random() % 2048);
  for ([[maybe_unused]] const auto iteration : state)
    benchmark::DoNotOptimize(best_fit_rows(lengths, 2048));
  state.SetItemsProcessed(state.iterations() * state.range(0));
}

void register_cases(const std::string& device, const BackendPtr& backend, bool products_only) {
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    const auto add = [&](const char* name, auto function) {
      return benchmark::RegisterBenchmark(fmt::format("{}/{}/{}", name, device, name_of(precision)),
                                          function, backend, dtype_of(precision))
          ->UseRealTime()
          ->Unit(benchmark::kMillisecond);
    };
    add("linear_layer", linear_layer);
    if (products_only) continue;
    add("attention", attention)->Arg(64)->Arg(512)->Arg(4096);
    add("rms_norm", rms_norm);
    add("swiglu", swiglu);
    add("cross_entropy", cross_entropy);
    add("lamb", lamb);
  }
}

void register_all() {
  register_cases("cpu", std::make_shared<CpuBackend>(MatmulLibrary::highway), false);
  register_cases("cpu-libtorch", std::make_shared<CpuBackend>(MatmulLibrary::libtorch), true);
  if (has_onednn())
    register_cases("cpu-onednn", std::make_shared<CpuBackend>(MatmulLibrary::onednn), true);
  if (!find_cuda_devices().names.empty()) register_cases("cuda", make_cuda_backend(0), false);
  benchmark::RegisterBenchmark("packer", packer)->Arg(16)->Arg(4096)->Unit(benchmark::kMicrosecond);
}

}  // namespace
}  // namespace twinstep::optimized

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  twinstep::optimized::register_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}

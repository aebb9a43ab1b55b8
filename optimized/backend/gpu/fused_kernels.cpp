#include "optimized/backend/gpu/fused_kernels.h"

#include <ATen/ops/cat.h>

namespace twinstep::optimized::gpu {
namespace {

int as_int(int64_t size) { return c10::checked_convert<int>(size, "a kernel's size"); }

/// Of [rows, width], or of [rows, heads, head_dim]. A kernel would misread any other dtype.
Rows rows_of(const at::Tensor& matrix, at::ScalarType dtype) {
  if (!matrix.defined()) return {};
  TORCH_CHECK(matrix.dtype() == dtype, "a kernel takes ", dtype, ", not ", matrix.dtype());
  TORCH_CHECK(matrix.select(0, 0).is_contiguous(), "a kernel takes no row with gaps");
  return {matrix.data_ptr(), matrix.stride(0)};
}

template <typename T = void>
T* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

bool fits_a_block(const Norm& norm) {
  const int widest = norm.bias_w.defined() ? kWidestLayerNorm : kWidestRmsNorm;
  return norm.input.dim() == 2 && norm.input.size(1) <= widest;
}

NormRows norm_rows_of(const Norm& norm) {
  const at::ScalarType working = norm.gain_w.scalar_type();
  const bool wide = norm.input.dtype() == at::kFloat;
  return {.type = type_of(working),
          .wide_input = wide,
          .rows = as_int(norm.input.size(0)),
          .width = as_int(norm.input.size(1)),
          .input = rows_of(norm.input, wide ? at::kFloat : working),
          .statistics = norm.statistics.data_ptr<float>(),
          .gain = norm.gain_w.const_data_ptr(),
          .bias = data_or_null(norm.bias_w),
          .gain_offset = static_cast<float>(norm.gain_offset),
          .eps = static_cast<float>(norm.eps)};
}

bool fits_a_warp(const HeadSteps& steps) {
  return steps.shape.head_dim <= kWidestHead &&
         (steps.norms.empty() || !steps.norms[0].bias_w.defined());
}

/// Leaves out a group to which nothing is to be done.
PrepareHeads heads_launch(const HeadSteps& steps, const HeadViews& from, const HeadViews& to) {
  const at::ScalarType dtype = to[0].scalar_type();
  as_int(2 * to[0].size(0) * to[0].size(1));  // the kernel counts heads in an int
  PrepareHeads launch{.type = type_of(dtype),
                      .rows = as_int(to[0].size(0)),
                      .head_dim = as_int(steps.shape.head_dim),
                      .rotary_width = steps.cos_sin.defined() ? as_int(steps.cos_sin.size(1)) : 0,
                      .cos_sin = data_or_null<float>(steps.cos_sin)};
  for (size_t i = 0; i < to.size(); ++i) {
    HeadGroup group{.heads = as_int(to[i].size(1)),
                    .turns = i < 2 && steps.cos_sin.defined(),
                    .from = rows_of(from[i], dtype),
                    .to = rows_of(to[i], dtype)};
    if (i < steps.norms.size()) {
      const Norm& norm = steps.norms[i];
      group.gain = norm.gain_w.const_data_ptr();
      group.unnormed = rows_of(norm.input, dtype);
      group.statistics = norm.statistics.data_ptr<float>();
      launch.gain_offset = static_cast<float>(norm.gain_offset);
      launch.eps = static_cast<float>(norm.eps);
    }
    if (group.turns || group.gain != nullptr || group.from.data != group.to.data) {
      launch.groups[launch.group_count++] = group;
    }
  }
  return launch;
}

Activate activation_launch(Activation kind, const at::Tensor& input, int64_t width,
                           const at::Tensor& d_out, const at::Tensor& result) {
  const at::ScalarType dtype = result.scalar_type();
  return {.type = type_of(dtype),
          .gelu = kind == Activation::gelu_tanh,
          .gated = input.size(1) > width,
          .rows = as_int(input.size(0)),
          .width = as_int(width),
          .input = rows_of(input, dtype),
          .d_out = rows_of(d_out, dtype),
          .result = rows_of(result, dtype)};
}

}  // namespace

std::unique_ptr<Kernels> make_kernels(const TrainingSpec& spec, Backend& backend, Device& device) {
  if (!spec.fused_kernels) return std::make_unique<LibraryKernels>(device, spec.deterministic);
  return std::make_unique<FusedKernels>(backend, device, spec.deterministic);
}

SumScratch FusedKernels::scratch() {
  if (!arrivals_.defined()) {
    partial_sums_ = backend_.allocate(SumScratch::kFloats, at::kFloat, Place::device);
    arrivals_ = backend_.allocate(SumScratch::kCounters, at::kInt, Place::device).zero_();
  }
  return {partial_sums_.data_ptr<float>(), data_or_null<unsigned>(arrivals_)};
}

void FusedKernels::matmul_with_bias(const at::Tensor& out, const at::Tensor& x_w,
                                    const at::Tensor& weight_w, const at::Tensor& bias_w) {
  if (out.numel() == 0) return;
  device().gemm_with_bias(out, x_w, weight_w, bias_w);
  tally(FlopCount(out.numel()) * x_w.size(1));
}

void FusedKernels::add_column_sums(const at::Tensor& sums, const at::Tensor& terms) {
  if (terms.numel() == 0) return;
  device().launch(ColumnSums{.type = type_of(terms.scalar_type()),
                             .rows = as_int(terms.size(0)),
                             .width = as_int(terms.size(1)),
                             .terms = rows_of(terms, terms.scalar_type()),
                             .sums = sums.data_ptr<float>(),
                             .scratch = scratch()});
}

void FusedKernels::look_up(const at::Tensor& out, const at::Tensor& table_w,
                           const at::Tensor& indices, double scale, bool accumulate) {
  if (out.numel() == 0) return;
  device().launch(LookUp{.type = type_of(table_w.scalar_type()),
                         .rows = as_int(out.size(0)),
                         .width = as_int(out.size(1)),
                         .table = rows_of(table_w, table_w.scalar_type()),
                         .indices = indices.const_data_ptr<int64_t>(),
                         .scale = static_cast<float>(scale),
                         .accumulate = accumulate,
                         .out = rows_of(out, at::kFloat)});
}

void FusedKernels::add_rows(const at::Tensor& table, const at::Tensor& indices,
                            const at::Tensor& order, const at::Tensor& rows, double scale) {
  if (order.numel() == 0) return;
  device().launch(AddRows{.count = as_int(order.numel()),
                          .width = as_int(rows.size(1)),
                          .table = rows_of(table, at::kFloat),
                          .indices = indices.const_data_ptr<int64_t>(),
                          .order = order.const_data_ptr<int64_t>(),
                          .terms = rows_of(rows, at::kFloat),
                          .scale = static_cast<float>(scale)});
}

void FusedKernels::norm(const Norm& norm, const Residual& terms, const at::Tensor& out) {
  if (out.numel() == 0) return;
  if (!fits_a_block(norm)) return TorchKernels::norm(norm, terms, out);
  const at::ScalarType working = norm.gain_w.scalar_type();
  device().launch(NormForward{.norm = norm_rows_of(norm),
                              .stream = rows_of(terms.stream, norm.input.scalar_type()),
                              .branch = rows_of(terms.branch, working),
                              .out = rows_of(out, working)});
}

void FusedKernels::norm_backward(const Norm& norm, const NormGradients& d) {
  if (d.out.numel() == 0) return;
  if (!fits_a_block(norm)) return TorchKernels::norm_backward(norm, d);
  const at::ScalarType working = norm.gain_w.scalar_type();
  const bool wide = d.input.dtype() == at::kFloat;
  device().launch(NormBackward{.norm = norm_rows_of(norm),
                               .d_out = rows_of(d.out, working),
                               .d_input = wide ? rows_of(d.input, at::kFloat) : Rows{},
                               .accumulate = d.accumulate,
                               .d_input_rounded = rows_of(wide ? d.input_w : d.input, working),
                               .d_gain = d.gain.data_ptr<float>(),
                               .d_bias = data_or_null<float>(d.bias),
                               .scratch = scratch()});
}

void FusedKernels::prepare_heads(const HeadSteps& steps, const at::Tensor& qkv) {
  if (qkv.numel() == 0) return;
  if (!fits_a_warp(steps)) return TorchKernels::prepare_heads(steps, qkv);
  const HeadViews heads = steps.shape.views_of(qkv);
  const PrepareHeads launch = heads_launch(steps, heads, heads);
  if (launch.group_count > 0) device().launch(launch);
}

void FusedKernels::prepare_heads_backward(const HeadSteps& steps, const HeadViews& d_prepared,
                                          const at::Tensor& d_qkv,
                                          std::span<const at::Tensor> d_gains) {
  if (d_qkv.numel() == 0) return;
  if (!fits_a_warp(steps)) {
    return TorchKernels::prepare_heads_backward(steps, d_prepared, d_qkv, d_gains);
  }
  PrepareHeads launch = heads_launch(steps, d_prepared, steps.shape.views_of(d_qkv));
  launch.backward = true;
  launch.scratch = scratch();
  for (size_t i = 0; i < steps.norms.size(); ++i) {
    launch.groups[i].d_gain = d_gains[i].data_ptr<float>();
  }
  if (launch.group_count > 0) device().launch(launch);
}

bool FusedKernels::uses_flash(const Attention& attention) const {
  return device().has_flash() && flash_takes(attention.working, attention.shape.head_dim) &&
         attention.qkv.size(0) > 0 && std::ssize(attention.branches) < kMostDocumentsAtOnce &&
         reinterpret_cast<uintptr_t>(attention.qkv.const_data_ptr()) % 16 == 0;
}

// Shared keys are copied for one group at a time, and again for backward.
FlashCall FusedKernels::call_for(const Attention& attention, const PathGroup& group) {
  const HeadShape& shape = attention.shape;
  HeadViews qkv = shape.views_of(attention.qkv);
  if (group.key_rows.defined()) {
    const auto paths = attention.qkv.narrow(1, shape.query_width(), 2 * shape.key_width())
                           .index_select(0, group.key_rows)
                           .unflatten(1, {2 * shape.kv_heads, shape.head_dim})
                           .chunk(2, 1);
    qkv = {qkv[0].narrow(0, group.first_row, group.rows), paths[0], paths[1]};
  }
  return flash_call(attention, group, qkv);
}

// For each group, `kept` has the log sums, and what else flash attention keeps.
void FusedKernels::attend(Attention& attention) {
  if (!uses_flash(attention)) return TorchKernels::attend(attention);
  std::vector<FlashResult> results;
  std::vector<at::Tensor> outputs;
  for (const PathGroup& group : attention.groups) {
    results.push_back(device().flash(call_for(attention, group)));
    outputs.push_back(results.back().output.flatten(1));
  }
  attention.output = outputs.size() == 1 ? outputs[0] : at::cat(outputs);
  attention.kept.clear();
  for (const FlashResult& result : results) {
    attention.kept.push_back(result.log_sums);
    std::ranges::copy(result.kept, std::back_inserter(attention.kept));
  }
  tally_attention(attention, 2);
}

HeadViews FusedKernels::group_gradients(const Attention& attention, size_t index,
                                        const at::Tensor& d_output) {
  const PathGroup& group = attention.groups[index];
  const auto own = [&](const at::Tensor& x) {
    return x.narrow(0, group.first_row, group.rows)
        .unflatten(1, {attention.shape.heads, attention.shape.head_dim});
  };
  const size_t count = attention.kept.size() / attention.groups.size();
  const auto kept = std::span(attention.kept).subspan(index * count, count);
  return device().flash_backward(call_for(attention, group),
                                 {own(attention.output), kept[0], {kept.begin() + 1, kept.end()}},
                                 own(d_output));
}

HeadViews FusedKernels::attention_gradients(const Attention& attention, const at::Tensor& d_output,
                                            const at::Tensor& d_qkv) {
  if (!uses_flash(attention))
    return LibraryKernels::attention_gradients(attention, d_output, d_qkv);
  tally_attention(attention, 5);
  if (!attention.groups[0].key_rows.defined()) return group_gradients(attention, 0, d_output);

  // A shared key's gradient is the sum over the paths that it lies on, in fp32.
  const HeadViews d_heads = attention.shape.views_of(d_qkv);
  const at::Tensor sums =
      backend_.borrow(2 * d_heads[1].numel(), at::kFloat).view({2, d_qkv.size(0), -1}).zero_();
  for (size_t i = 0; i < attention.groups.size(); ++i) {
    const PathGroup& group = attention.groups[i];
    const HeadViews d_paths = group_gradients(attention, i, d_output);
    d_heads[0].narrow(0, group.first_row, group.rows).copy_(d_paths[0]);
    for (const int which : {0, 1}) {
      add_rows(sums[which], group.key_rows, group.key_order,
               d_paths[1 + which].flatten(1).to(at::kFloat), 1);
    }
  }
  for (const int which : {0, 1}) d_heads[1 + which].copy_(sums[which].view_as(d_heads[1]));
  return d_heads;
}

void FusedKernels::activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) {
  if (input.numel() > 0) device().launch(activation_launch(kind, input, out_w.size(1), {}, out_w));
}

void FusedKernels::activate_backward(Activation kind, const at::Tensor& input,
                                     const at::Tensor& d_out, const at::Tensor& d_input_w) {
  if (input.numel() == 0) return;
  device().launch(activation_launch(kind, input, d_out.size(1), d_out, d_input_w));
}

void FusedKernels::loss(const ObjectiveSpec& objective, const at::Tensor& logits,
                        const Targets& targets, const at::Tensor& losses,
                        const at::Tensor& d_logits_w) {
  if (logits.numel() == 0) return;
  const at::ScalarType dtype = d_logits_w.scalar_type();
  device().launch(CrossEntropy{.type = type_of(dtype),
                               .rows = as_int(logits.size(0)),
                               .width = as_int(logits.size(1)),
                               .logits = rows_of(logits, dtype),
                               .targets = targets.ids.const_data_ptr<int64_t>(),
                               .weights = targets.weights.const_data_ptr<float>(),
                               .rollouts = rollouts_of(targets),
                               .bounds = ratio_bounds(objective),
                               .smoothing = static_cast<float>(objective.label_smoothing),
                               .z_loss = static_cast<float>(objective.z_loss),
                               .losses = losses.data_ptr<float>(),
                               .d_logits = rows_of(d_logits_w, dtype)});
}

}  // namespace twinstep::optimized::gpu

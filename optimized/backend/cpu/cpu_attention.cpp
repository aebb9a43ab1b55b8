#include "optimized/backend/cpu/cpu_attention.h"

#include "optimized/backend/cpu/share_out.h"
#include "optimized/backend/cpu/simd/attention.h"

#include <c10/util/ScopeExit.h>

#include <numeric>

namespace twinstep::optimized {
namespace {

struct AttentionTask {
  simd::AttentionHead head;
  int64_t first;  // row
};

// Those of one head lie side by side, in the order of their rows.
std::vector<AttentionTask> attention_tasks(const Attention& attention) {
  const HeadShape& shape = attention.shape;
  const int64_t group = shape.heads / shape.kv_heads;
  std::vector<AttentionTask> tasks;
  for (size_t document = 0; document + 1 < attention.bounds.size(); ++document) {
    const int64_t row = attention.bounds[document];
    const float* qkv = attention.qkv.const_data_ptr<float>() + row * shape.qkv_width();
    float* output = attention.output.data_ptr<float>() + row * shape.query_width();
    for (int64_t head = 0; head < shape.kv_heads; ++head) {
      const float* keys = qkv + shape.query_width() + head * shape.head_dim;
      const simd::AttentionHead whole{.length = attention.bounds[document + 1] - row,
                                      .group = group,
                                      .head_dim = shape.head_dim,
                                      .window = attention.window,
                                      .scale = static_cast<float>(attention.scale),
                                      .working = precision_of(attention.working),
                                      .q = qkv + head * group * shape.head_dim,
                                      .k = keys,
                                      .v = keys + shape.key_width(),
                                      .qkv_stride = shape.qkv_width(),
                                      .output = output + head * group * shape.head_dim,
                                      .output_stride = shape.query_width(),
                                      .log_sums = attention.log_sums.data_ptr<float>() +
                                                  head * group * attention.log_sums.stride(0) + row,
                                      .log_sums_stride = attention.log_sums.stride(0)};
      for (int64_t first = 0; first < whole.length; first += simd::kRowsOfATask)
        tasks.push_back({whole, first});
    }
  }
  return tasks;
}

// Those of the greatest size first. body(i) returns the multiply-adds of task i.
template <typename Size, typename Body>
int64_t run_tasks(const std::vector<AttentionTask>& tasks, const Size& size_of, const Body& body) {
  std::vector<size_t> order(tasks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return size_of(tasks[i]); });
  std::atomic<int64_t> multiply_adds = 0;
  share_out(std::ssize(tasks), at::get_num_threads(),
            [&](int64_t i) { multiply_adds += body(order[i]); });
  return multiply_adds;
}

}  // namespace

int64_t cpu_attend(const Attention& attention) {
  const std::vector<AttentionTask> tasks = attention_tasks(attention);
  const auto pairs = [](const AttentionTask& task) {
    const int64_t end = std::min(task.first + simd::kRowsOfATask, task.head.length);
    return end * end - task.first * task.first;
  };
  return run_tasks(tasks, pairs,
                   [&](size_t i) { return simd::attend(tasks[i].head, tasks[i].first); });
}

int64_t cpu_attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv) {
  const float* qkv = attention.qkv.const_data_ptr<float>();
  const float* output = attention.output.const_data_ptr<float>();
  const float* dy = d_output.const_data_ptr<float>();
  auto* dx = d_qkv.data_ptr<float>();
  const std::vector<AttentionTask> tasks = attention_tasks(attention);
  std::vector<std::atomic<int64_t>> done(tasks.size() + 1);  // task i's is at i + 1
  for (auto& each : done) each = INT64_MAX;
  // By this size, each task begins after the one that it waits for.
  const auto queries = [](const AttentionTask& task) { return task.head.length - task.first; };
  return run_tasks(tasks, queries, [&](size_t i) {
    const auto& [head, first] = tasks[i];
    const auto also_on_failure = c10::make_scope_exit([&] { done[i + 1] = 0; });
    return simd::attend_backward(head,
                                 {dy + (head.output - output), dx + (head.q - qkv),
                                  dx + (head.k - qkv), dx + (head.v - qkv)},
                                 first, {.own = &done[i + 1], .earlier = &done[i]});
  });
}

}  // namespace twinstep::optimized

#include "optimized/backend/cpu/cpu_attention.h"

#include "optimized/backend/cpu/share_out.h"
#include "optimized/backend/cpu/simd/attention.h"

#include <c10/util/ScopeExit.h>

#include <map>
#include <numeric>

namespace twinstep::optimized {
namespace {

/// The same for every key head.
struct AttentionTask {
  simd::Run run;
  int64_t size = 0;      // those of the greatest begin first
  int64_t earlier = -1;  // in backward, the task whose keys come before these on the path
};

std::vector<AttentionTask> tasks_by_queries(Branches branches) {
  std::vector<AttentionTask> tasks;
  for (int64_t i = 0; i < std::ssize(branches); ++i) {
    const int64_t length = branches[i].path_length();
    for (int64_t first = branches[i].position; first < length; first += simd::kRowsOfATask) {
      const int64_t end = std::min(first + simd::kRowsOfATask, length);
      tasks.push_back({{i, first, end - first}, end * end - first * first});
    }
  }
  return tasks;
}

// A task's size is its queries, so it begins after the one that it waits for.
std::vector<AttentionTask> tasks_by_keys(Branches branches) {
  // For each branch, the positions at which it ends or is left, and the task that ends at each.
  std::vector<std::map<int64_t, int64_t>> forks(branches.size());
  for (int64_t i = 0; i < std::ssize(branches); ++i) {
    forks[i].try_emplace(branches[i].path_length());
    if (branches[i].parent >= 0) forks[branches[i].parent].try_emplace(branches[i].position);
  }
  std::vector<AttentionTask> tasks;
  for (int64_t i = 0; i < std::ssize(branches); ++i) {
    const Branch& branch = branches[i];
    int64_t first = branch.position;
    int64_t earlier = branch.parent < 0 ? -1 : forks[branch.parent].at(first);
    for (auto& [fork, last_task] : forks[i]) {
      int64_t end = i + 1;
      while (end < std::ssize(branches) && branches[end].position >= fork) ++end;
      while (first < fork) {
        const int64_t count = std::min(simd::kRowsOfATask, fork - first);
        const int64_t queries = branches[end - 1].end - (branch.first + first - branch.position);
        tasks.push_back({{i, first, count, end}, queries, earlier});
        earlier = last_task = std::ssize(tasks) - 1;
        first += count;
      }
    }
  }
  return tasks;
}

// For each branch, the rows of its whole tree.
std::vector<int64_t> tree_rows_of(Branches branches) {
  std::vector<int64_t> rows;
  size_t root = 0;
  for (size_t next = 1; next <= branches.size(); ++next) {
    if (next < branches.size() && branches[next].position > 0) continue;
    rows.resize(next, branches[next - 1].end - branches[root].first);
    root = next;
  }
  return rows;
}

simd::AttentionHead head_of(const Attention& attention, int64_t head, int64_t tree_rows) {
  const HeadShape& shape = attention.shape;
  const int64_t group = shape.heads / shape.kv_heads;
  const float* qkv = attention.qkv.const_data_ptr<float>();
  const float* keys = qkv + shape.query_width() + head * shape.head_dim;
  const int64_t log_sums_stride = attention.log_sums.stride(0);
  return {.branches = attention.branches,
          .tree_rows = tree_rows,
          .group = group,
          .head_dim = shape.head_dim,
          .window = attention.window,
          .scale = static_cast<float>(attention.scale),
          .working = precision_of(attention.working),
          .q = qkv + head * group * shape.head_dim,
          .k = keys,
          .v = keys + shape.key_width(),
          .qkv_stride = shape.qkv_width(),
          .output = attention.output.data_ptr<float>() + head * group * shape.head_dim,
          .output_stride = shape.query_width(),
          .log_sums = attention.log_sums.data_ptr<float>() + head * group * log_sums_stride,
          .log_sums_stride = log_sums_stride};
}

// body(head, its number, task) returns its multiply-adds.
template <typename Body>
int64_t run_tasks(const Attention& attention, const std::vector<AttentionTask>& tasks,
                  const Body& body) {
  std::vector<int64_t> order(tasks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return tasks[i].size; });
  const std::vector<int64_t> tree_rows = tree_rows_of(attention.branches);
  const int64_t heads = attention.shape.kv_heads;
  std::atomic<int64_t> multiply_adds = 0;
  share_out(std::ssize(tasks) * heads, at::get_num_threads(), [&](int64_t i) {
    const int64_t task = order[i / heads];
    multiply_adds +=
        body(head_of(attention, i % heads, tree_rows[tasks[task].run.branch]), i % heads, task);
  });
  return multiply_adds;
}

}  // namespace

int64_t cpu_attend(const Attention& attention) {
  const std::vector<AttentionTask> tasks = tasks_by_queries(attention.branches);
  return run_tasks(attention, tasks, [&](const simd::AttentionHead& head, int64_t, int64_t task) {
    return simd::attend(head, tasks[task].run);
  });
}

int64_t cpu_attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv) {
  const float* qkv = attention.qkv.const_data_ptr<float>();
  const float* output = attention.output.const_data_ptr<float>();
  const float* dy = d_output.const_data_ptr<float>();
  auto* dx = d_qkv.data_ptr<float>();
  const std::vector<AttentionTask> tasks = tasks_by_keys(attention.branches);
  std::vector<std::atomic<int64_t>> all_done(attention.shape.kv_heads * tasks.size());
  for (auto& each : all_done) each = INT64_MAX;
  return run_tasks(attention, tasks,
                   [&](const simd::AttentionHead& head, int64_t number, int64_t task) {
                     std::atomic<int64_t>* done = &all_done[number * tasks.size()];
                     const int64_t earlier = tasks[task].earlier;
                     const auto also_on_failure = c10::make_scope_exit([&] { done[task] = 0; });
                     return simd::attend_backward(
                         head,
                         {dy + (head.output - output), dx + (head.q - qkv), dx + (head.k - qkv),
                          dx + (head.v - qkv)},
                         tasks[task].run,
                         {.own = done + task, .earlier = earlier < 0 ? nullptr : done + earlier});
                   });
}

}  // namespace twinstep::optimized

#include "optimized/backend/cpu/simd/attention.h"

#include "optimized/backend/cpu/simd/scratch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/backend/cpu/simd/attention.cpp"
#include <hwy/foreach_target.h>

#include "optimized/backend/cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace twinstep::optimized::simd::HWY_NAMESPACE {
namespace {

// A block of queries meets the keys from the tile where its window begins up to its own last row.
// So without a window, the masked pairs that are computed are one triangle for each block.
constexpr int64_t kQueries = 48;
constexpr int64_t kKeys = 64;

/// An fp32 matrix in scratch memory.
struct Block {
  float* data;
  int64_t stride;

  float* row(int64_t i) const { return data + i * stride; }
  Block from(int64_t i, int64_t j = 0) const { return {row(i) + j, stride}; }
};

/// Cuts the thread's scratch into blocks. Their rows must be multiples of 16, to keep them aligned.
class Scratch {
 public:
  explicit Scratch(int64_t size) : next_(thread_scratch(size)) {}
  Block take(int64_t rows, int64_t columns) {
    return {std::exchange(next_, next_ + rows * columns), columns};
  }

 private:
  float* next_;
};

int64_t first_key_of(int64_t query, const AttentionTask& task) {
  return std::max<int64_t>(query + 1 - task.window, 0);
}

int64_t first_tile_of(int64_t query, const AttentionTask& task) {
  return first_key_of(query, task) / kKeys * kKeys;
}

void copy_rows(const float* from, int64_t stride, Block to, int64_t rows, int64_t width) {
  for (int64_t i = 0; i < rows; ++i) convert(from + i * stride, to.row(i), width);
}

// [length, d] -> a block of [d, kKeys] for every kKeys rows.
void transpose_keys(const float* from, const AttentionTask& task, Block to) {
  for (int64_t j = 0; j < task.length; j += kKeys) {
    transpose(from + j * task.qkv_stride, task.qkv_stride, to.data + j * task.head_dim, kKeys,
              std::min(kKeys, task.length - j), task.head_dim);
  }
}

// c [m, n] = or += a [m, k] @ b [k, n]
int64_t multiply(Block a, Block b, Block c, int64_t m, int64_t n, int64_t k, bool accumulate) {
  return multiply_block(
      {a.data, a.stride, 1, b.data, b.stride, c.data, c.stride, m, n, k, accumulate});
}

// c [m, n] += a [k, m]^T @ b [k, n]
int64_t add_transposed_product(Block a, Block b, Block c, int64_t m, int64_t n, int64_t k) {
  return multiply_block({a.data, 1, a.stride, b.data, b.stride, c.data, c.stride, m, n, k, true});
}

int64_t run_attend(const AttentionTask& task) {
  const int64_t d = task.head_dim;
  const auto padded = static_cast<int64_t>(hwy::RoundUpTo(task.length, kKeys));
  const int64_t score_stride = padded + 16;  // not a power of two, for the cache's sake
  Scratch scratch(2 * (padded + kQueries) * d + kQueries * score_stride);
  const Block keys_t = scratch.take(padded, d);
  const Block values = scratch.take(padded, d);
  const Block queries = scratch.take(kQueries, d);
  const Block mixed = scratch.take(kQueries, d);
  const Block scores = scratch.take(kQueries, score_stride);
  transpose_keys(task.k, task, keys_t);
  copy_rows(task.v, task.qkv_stride, values, task.length, d);

  int64_t work = 0;
  for (int64_t head = 0; head < task.group; ++head) {
    for (int64_t first = 0; first < task.length; first += kQueries) {
      const int64_t rows = std::min(kQueries, task.length - first);
      const int64_t begin = first_tile_of(first, task);
      const int64_t visible = first + rows;
      copy_rows(task.q + first * task.qkv_stride + head * d, task.qkv_stride, queries, rows, d);
      for (int64_t j = begin; j < visible; j += kKeys) {
        work += multiply(queries, {keys_t.row(j), kKeys}, scores.from(0, j), rows,
                         std::min(kKeys, visible - j), d, false);
      }

      std::array<float, kQueries> sums{};
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t from = first_key_of(first + i, task);
        const int64_t to = first + i + 1;
        const auto [largest, sum] = exponentiate(scores.row(i) + from, to - from, task.scale);
        std::fill(scores.row(i) + begin, scores.row(i) + from, 0.0F);
        std::fill(scores.row(i) + to, scores.row(i) + visible, 0.0F);
        task.log_sums[head * task.log_sums_stride + first + i] = largest + std::log(sum);
        sums[i] = sum;
      }

      for (int64_t j = begin; j < visible; j += kKeys) {
        work += multiply(scores.from(0, j), values.from(j), mixed, rows, d,
                         std::min(kKeys, visible - j), j > begin);
      }
      for (int64_t i = 0; i < rows; ++i) {
        const float* in = mixed.row(i);
        float* out = task.output + (first + i) * task.output_stride + head * d;
        for_each_vector(d, [&](int64_t e, auto lanes) {
          store(load(in + e, lanes) / splat(sums[i]), out + e, lanes);
        });
      }
    }
  }
  return work;
}

float dot(const float* a, const float* b, int64_t size) {
  Vec sum = zeros();
  for_each_vector(size, [&](int64_t i, auto lanes) {
    sum = hn::MulAdd(load(a + i, lanes), load(b + i, lanes), sum);
  });
  return sum_of_lanes(sum);
}

// One row of a tile of `width` keys, of which the query meets those in [from, to). Turns the
// scores s into p = exp(scale * s - log_sum), and dp into ds = scale * p * (dp - mean), where
// mean = sum_j p_j dp_j = d_output . output.
void softmax_backward(float* s, float* dp, int64_t from, int64_t to, int64_t width, float scale,
                      float log_sum, float mean) {
  for_each_vector(to - from, [&](int64_t offset, auto lanes) {
    const int64_t j = from + offset;
    const Vec p = exp(hn::MulSub(load(s + j, lanes), splat(scale), splat(log_sum)));
    store(p, s + j, lanes);
    store(p * (load(dp + j, lanes) - splat(mean)) * splat(scale), dp + j, lanes);
  });
  for (float* row : {s, dp}) {
    std::fill(row, row + from, 0.0F);
    std::fill(row + to, row + width, 0.0F);
  }
}

int64_t run_attend_backward(const AttentionTask& task, const AttentionGradients& gradients) {
  const int64_t d = task.head_dim;
  const int64_t stride = task.qkv_stride;
  const auto padded = static_cast<int64_t>(hwy::RoundUpTo(task.length, kKeys));
  Scratch scratch((5 * padded + 3 * kQueries) * d + 2 * kQueries * kKeys);
  const Block keys_t = scratch.take(padded, d);
  const Block values_t = scratch.take(padded, d);
  const Block keys = scratch.take(padded, d);
  const Block d_keys = scratch.take(padded, d);
  const Block d_values = scratch.take(padded, d);
  const Block queries = scratch.take(kQueries, d);
  const Block d_queries = scratch.take(kQueries, d);
  const Block d_mixed = scratch.take(kQueries, d);
  const Block p = scratch.take(kQueries, kKeys);
  const Block d_scores = scratch.take(kQueries, kKeys);

  transpose_keys(task.k, task, keys_t);
  transpose_keys(task.v, task, values_t);
  copy_rows(task.k, stride, keys, task.length, d);
  std::fill_n(d_keys.data, task.length * d, 0.0F);
  std::fill_n(d_values.data, task.length * d, 0.0F);

  int64_t work = 0;
  for (int64_t head = 0; head < task.group; ++head) {
    for (int64_t first = 0; first < task.length; first += kQueries) {
      const int64_t rows = std::min(kQueries, task.length - first);
      const int64_t in_qkv = first * stride + head * d;
      const int64_t in_output = first * task.output_stride + head * d;
      const float* log_sums = task.log_sums + head * task.log_sums_stride + first;
      copy_rows(task.q + in_qkv, stride, queries, rows, d);
      copy_rows(gradients.d_output + in_output, task.output_stride, d_mixed, rows, d);
      std::array<float, kQueries> means{};
      for (int64_t i = 0; i < rows; ++i) {
        means[i] = dot(d_mixed.row(i), task.output + in_output + i * task.output_stride, d);
      }

      const int64_t begin = first_tile_of(first, task);
      for (int64_t j = begin; j < first + rows; j += kKeys) {
        const int64_t width = std::min(kKeys, first + rows - j);
        work += multiply(queries, {keys_t.row(j), kKeys}, p, rows, width, d, false);
        work += multiply(d_mixed, {values_t.row(j), kKeys}, d_scores, rows, width, d, false);
        for (int64_t i = 0; i < rows; ++i) {
          const int64_t from = std::clamp<int64_t>(first_key_of(first + i, task) - j, 0, width);
          const int64_t to = std::clamp<int64_t>(first + i + 1 - j, 0, width);
          softmax_backward(p.row(i), d_scores.row(i), from, to, width, task.scale, log_sums[i],
                           means[i]);
        }
        work += add_transposed_product(p, d_mixed, d_values.from(j), width, d, rows);
        work += add_transposed_product(d_scores, queries, d_keys.from(j), width, d, rows);
        work += multiply(d_scores, keys.from(j), d_queries, rows, d, width, j > begin);
      }
      copy_rows(d_queries.data, d, {gradients.d_q + in_qkv, stride}, rows, d);
    }
  }
  copy_rows(d_keys.data, d, {gradients.d_k, stride}, task.length, d);
  copy_rows(d_values.data, d, {gradients.d_v, stride}, task.length, d);
  return work;
}

}  // namespace
}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace twinstep::optimized::simd {

HWY_EXPORT(run_attend);
int64_t attend(const AttentionTask& task) { return HWY_DYNAMIC_DISPATCH(run_attend)(task); }

HWY_EXPORT(run_attend_backward);
int64_t attend_backward(const AttentionTask& task, const AttentionGradients& gradients) {
  return HWY_DYNAMIC_DISPATCH(run_attend_backward)(task, gradients);
}

}  // namespace twinstep::optimized::simd
#endif

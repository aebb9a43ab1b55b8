#include "optimized/backend/cpu/simd/attention.h"

#include "optimized/backend/cpu/simd/scratch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <thread>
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

static_assert(kRowsOfATask % kQueries == 0 && kRowsOfATask % kKeys == 0);

using Source = Strided<const float>;

/// Cuts the thread's scratch into blocks whose rows are whole cache lines.
class Scratch {
 public:
  static int64_t padded(int64_t columns) {
    return hwy::DivCeil(columns, kLineFloats) * kLineFloats;
  }

  explicit Scratch(int64_t size) : next_(thread_scratch(size)) {}
  Block take(int64_t rows, int64_t columns) {
    return {std::exchange(next_, next_ + rows * padded(columns)), padded(columns)};
  }

 private:
  float* next_;
};

int64_t first_key_of(int64_t query, const AttentionHead& head) {
  return std::max<int64_t>(query + 1 - head.window, 0);
}

int64_t first_tile_of(int64_t query, const AttentionHead& head) {
  return first_key_of(query, head) / kKeys * kKeys;
}

/// The products of a task, with their operands in one form. Sizes are in elements.
template <typename Form>
struct Products {
  int64_t multiply_adds = 0;

  // c [m, n] = or += a [m, k] @ b [k, n]
  void multiply(Block a, Block b, Block c, int64_t m, int64_t n, int64_t k, bool accumulate) {
    multiply_block<Form>({a.data, a.stride, 1, b.data, b.stride, c.data, c.stride, m, n,
                          words_in<Form>(k), accumulate});
    multiply_adds += m * n * k;
  }

  // c [m, n] += a [k, m]^T @ b [k, n]
  void add_transposed(Block a, Block b, Block c, int64_t m, int64_t n, int64_t k) {
    multiply_block<Form>(
        {a.data, 1, a.stride, b.data, b.stride, c.data, c.stride, m, n, words_in<Form>(k), true});
    multiply_adds += m * n * k;
  }

  // These two give a tile in fp32 as words: itself, or a copy in `room`.
  static Block along(Block tile, Block room, int64_t rows, int64_t depth) {
    if constexpr (Form::kElements == 1) return tile;
    copy_along<Form>(tile, room, rows, depth);
    return room;
  }
  static Block across(Block tile, Block room, int64_t depth, int64_t width) {
    if constexpr (Form::kElements == 1) return tile;
    copy_across<Form>(tile, room, depth, width);
    return room;
  }
};

// [count, d] -> a block of [words, kKeys] for every kKeys rows, of which key j's begins at row j.
template <typename Form>
Block transpose_keys(Source from, int64_t count, int64_t d, Scratch& scratch) {
  const Block to = scratch.take(hwy::DivCeil(count, kKeys) * kKeys, words_in<Form>(d));
  for (int64_t j = 0; j < count; j += kKeys)
    transpose<Form>(from.from(j), {to.row(j), kKeys}, std::min(kKeys, count - j), d);
  return to;
}

template <typename Form>
float rounded_sum(const float* terms, int64_t size) {
  Vec sum = zeros();
  for_each_vector(size, [&](int64_t i, auto lanes) { sum += Form::rounded(terms + i, lanes); });
  return sum_of_lanes(sum);
}

// The rows at the positions [first, end) of a branch's path: where they lie, or else in `room`.
Source on_path(const AttentionHead& head, const float* rows, int64_t branch, int64_t first,
               int64_t end, Block room) {
  const Source all{rows, head.qkv_stride};
  const Branch& own = head.branches[branch];
  if (first >= own.position) return all.from(own.first + first - own.position);
  for_each_run(head.branches, branch, [&](int64_t row, int64_t position, int64_t count) {
    const int64_t from = std::max(first, position);
    const int64_t to = std::min(end, position + count);
    if (from < to) {
      copy_along<Singles>(all.from(row + from - position), room.from(from - first), to - from,
                          head.head_dim);
    }
  });
  return {room.data, room.stride};
}

// Queries and keys are counted by their positions.
template <typename Form>
int64_t attend_in(const AttentionHead& head, const Run& run) {
  const int64_t d = head.head_dim;
  const Branch& branch = head.branches[run.branch];
  const int64_t to_row = branch.first - branch.position;
  const int64_t end = run.position + run.count;
  const int64_t base = first_tile_of(run.position, head);  // the keys below are counted from here
  const int64_t padded = hwy::DivCeil(end - base, kKeys) * kKeys;
  const int64_t score_stride = padded + kLineFloats;  // not a power of two, for the cache's sake
  Scratch scratch((3 * padded + 2 * kQueries) * Scratch::padded(d) +
                  kQueries * (score_stride + kKeys));
  const auto path_of = [&, room = scratch.take(padded, d)](const float* rows) {
    return on_path(head, rows, run.branch, base, end, room);
  };
  const Block keys_t = transpose_keys<Form>(path_of(head.k), end - base, d, scratch);
  const Block values = scratch.take(words_in<Form>(padded), d);
  const Block queries = scratch.take(kQueries, d);
  const Block mixed = scratch.take(kQueries, d);
  const Block scores = scratch.take(kQueries, score_stride);
  const Block room = scratch.take(kQueries, kKeys);
  copy_across<Form>(path_of(head.v), values, end - base, d);

  Products<Form> products;
  for (int64_t member = 0; member < head.group; ++member) {
    for (int64_t first = run.position; first < end; first += kQueries) {
      const int64_t rows = std::min(kQueries, end - first);
      const int64_t begin = first_tile_of(first, head) - base;
      const int64_t visible = first + rows - base;
      copy_along<Form>(Source{head.q, head.qkv_stride}.from(first + to_row, member * d), queries,
                       rows, d);
      for (int64_t j = begin; j < visible; j += kKeys) {
        products.multiply(queries, {keys_t.row(j), kKeys}, scores.from(0, j), rows,
                          std::min(kKeys, visible - j), d, false);
      }

      std::array<float, kQueries> sums{};
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t from = first_key_of(first + i, head) - base;
        const int64_t to = first + i + 1 - base;
        const auto [largest, sum] = exponentiate(scores.row(i) + from, to - from, head.scale);
        std::fill(scores.row(i) + begin, scores.row(i) + from, 0.0F);
        std::fill(scores.row(i) + to, scores.row(i) + visible, 0.0F);
        head.log_sums[member * head.log_sums_stride + first + to_row + i] = largest + std::log(sum);
        // As the product sees them, the weights still add up to 1, and equal values stay so.
        sums[i] = Form::kElements == 1 ? sum : rounded_sum<Form>(scores.row(i) + from, to - from);
      }

      for (int64_t j = begin; j < visible; j += kKeys) {
        const int64_t width = std::min(kKeys, visible - j);
        products.multiply(products.along(scores.from(0, j), room, rows, width),
                          values.from(words_in<Form>(j)), mixed, rows, d, width, j > begin);
      }
      for (int64_t i = 0; i < rows; ++i) {
        const float* in = mixed.row(i);
        float* out = head.output + (first + to_row + i) * head.output_stride + member * d;
        for_each_vector(d, [&](int64_t e, auto lanes) {
          store(load(in + e, lanes) / splat(sums[i]), out + e, lanes);
        });
      }
    }
  }
  return products.multiply_adds;
}

// With `a` as the products see it, so that what should cancel against them does.
template <typename Form>
float dot(const float* a, const float* b, int64_t size) {
  Vec sum = zeros();
  for_each_vector(size, [&](int64_t i, auto lanes) {
    sum = hn::MulAdd(Form::rounded(a + i, lanes), load(b + i, lanes), sum);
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

void put_rows(Block from, Block to, int64_t rows, int64_t width, bool accumulate) {
  for (int64_t i = 0; i < rows; ++i) {
    for_each_vector(width, [&](int64_t j, auto lanes) {
      const Vec term = load(from.row(i) + j, lanes);
      store(accumulate ? term + load(to.row(i) + j, lanes) : term, to.row(i) + j, lanes);
    });
  }
}

/// One task of backward: some keys, and every query that meets them.
template <typename Form>
class KeysBackward {
 public:
  KeysBackward(const AttentionHead& head, const AttentionGradients& gradients, const Run& keys)
      : head_(head), gradients_(gradients), d_(head.head_dim), run_(keys), count_(keys.count) {
    copy_across<Form>(own(head.k), keys_, count_, d_);
    std::fill_n(d_keys_.data, count_ * d_keys_.stride, 0.0F);
    std::fill_n(d_values_.data, count_ * d_values_.stride, 0.0F);
  }

  int64_t run(Turn turn) {
    for (int64_t i = run_.end_of_subtree; i-- > run_.branch;) {
      const Branch& branch = head_.branches[i];
      const int64_t from = std::max(branch.position, run_.position);
      const int64_t end = branch.path_length();
      for (int64_t at = from + (end - from - 1) / kQueries * kQueries; at >= from; at -= kQueries)
        take_turn(branch.first + at - branch.position, at, std::min(kQueries, end - at), turn);
    }
    put_rows(d_keys_, own(gradients_.d_k), count_, d_, /*accumulate=*/false);
    put_rows(d_values_, own(gradients_.d_v), count_, d_, /*accumulate=*/false);
    return products_.multiply_adds;
  }

 private:
  template <typename T>
  Strided<T> own(T* rows) const {
    const Branch& branch = head_.branches[run_.branch];
    return Strided<T>{rows, head_.qkv_stride}.from(branch.first + run_.position - branch.position);
  }

  // For a block of queries, from row `first` on. A root starts their gradient, and others add to
  // it.
  void take_turn(int64_t first, int64_t position, int64_t rows, Turn turn) {
    const bool in_window = first_key_of(position, head_) < run_.position + count_;
    const bool follows = turn.earlier != nullptr;
    for (int64_t member = 0; member < head_.group; ++member) {
      if (in_window) meet(member, first, position, rows);
      while (follows && turn.earlier->load(std::memory_order_acquire) > first)
        std::this_thread::yield();
      const Block d_q = Block{gradients_.d_q, head_.qkv_stride}.from(first, member * d_);
      if (in_window) put_rows(d_queries_, d_q, rows, d_, follows);
      for (int64_t i = 0; i < rows && !in_window && !follows; ++i)
        std::fill_n(d_q.row(i), d_, 0.0F);
    }
    turn.own->store(first, std::memory_order_release);
  }

  // Adds to the keys' and values' gradients, and fills `d_queries_`.
  void meet(int64_t member, int64_t first, int64_t position, int64_t rows) {
    const Source q = Source{head_.q, head_.qkv_stride}.from(first, member * d_);
    const Source output = Source{head_.output, head_.output_stride}.from(first, member * d_);
    const Source d_output =
        Source{gradients_.d_output, head_.output_stride}.from(first, member * d_);
    const float* log_sums = head_.log_sums + member * head_.log_sums_stride + first;
    copy_along<Singles>(q, queries_, rows, d_);
    copy_along<Singles>(d_output, d_mixed_, rows, d_);
    std::array<float, kQueries> means{};
    for (int64_t i = 0; i < rows; ++i) means[i] = dot<Form>(d_mixed_.row(i), output.row(i), d_);
    const Block q_along = products_.along(queries_, rooms_[0], rows, d_);
    const Block q_across = products_.across(queries_, rooms_[1], rows, d_);
    const Block d_along = products_.along(d_mixed_, rooms_[2], rows, d_);
    const Block d_across = products_.across(d_mixed_, rooms_[3], rows, d_);

    // From here on, keys are counted from the first of the run.
    const int64_t base = run_.position;
    const int64_t begin =
        std::max<int64_t>(first_key_of(position, head_) - base, 0) / kKeys * kKeys;
    const int64_t end = std::min(position + rows - base, count_);
    for (int64_t j = begin; j < end; j += kKeys) {
      const int64_t width = std::min(kKeys, end - j);
      products_.multiply(q_along, {keys_t_.row(j), kKeys}, p_, rows, width, d_, false);
      products_.multiply(d_along, {values_t_.row(j), kKeys}, d_scores_, rows, width, d_, false);
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t from =
            std::clamp<int64_t>(first_key_of(position + i, head_) - base - j, 0, width);
        const int64_t to = std::clamp<int64_t>(position + i + 1 - base - j, 0, width);
        softmax_backward(p_.row(i), d_scores_.row(i), from, to, width, head_.scale, log_sums[i],
                         means[i]);
      }
      products_.add_transposed(products_.across(p_, room_, rows, width), d_across,
                               d_values_.from(j), width, d_, rows);
      products_.add_transposed(products_.across(d_scores_, room_, rows, width), q_across,
                               d_keys_.from(j), width, d_, rows);
      products_.multiply(products_.along(d_scores_, room_, rows, width),
                         keys_.from(words_in<Form>(j)), d_queries_, rows, d_, width, j > begin);
    }
  }

  const AttentionHead& head_;
  const AttentionGradients& gradients_;
  int64_t d_;
  Run run_;
  int64_t count_;
  Products<Form> products_;
  Scratch scratch_{(5 * kRowsOfATask + 7 * kQueries) * Scratch::padded(d_) + 3 * kQueries * kKeys};
  Block keys_t_ = transpose_keys<Form>(own(head_.k), count_, d_, scratch_);
  Block values_t_ = transpose_keys<Form>(own(head_.v), count_, d_, scratch_);
  Block keys_ = scratch_.take(words_in<Form>(count_), d_);
  Block d_keys_ = scratch_.take(count_, d_);
  Block d_values_ = scratch_.take(count_, d_);
  Block queries_ = scratch_.take(kQueries, d_);
  Block d_queries_ = scratch_.take(kQueries, d_);
  Block d_mixed_ = scratch_.take(kQueries, d_);
  std::array<Block, 4> rooms_{scratch_.take(kQueries, d_), scratch_.take(kQueries, d_),
                              scratch_.take(kQueries, d_), scratch_.take(kQueries, d_)};
  Block p_ = scratch_.take(kQueries, kKeys);
  Block d_scores_ = scratch_.take(kQueries, kKeys);
  Block room_ = scratch_.take(kQueries, kKeys);
};

// For less than a block of queries, making pairs costs more than they save.
Precision products_of(const AttentionHead& head) {
  return head.tree_rows < kQueries ? Precision::fp32 : head.working;
}

int64_t run_attend(const AttentionHead& head, const Run& queries) {
  return with_form(products_of(head),
                   [&]<typename Form>(Form) { return attend_in<Form>(head, queries); });
}

int64_t run_attend_backward(const AttentionHead& head, const AttentionGradients& gradients,
                            const Run& keys, Turn turn) {
  return with_form(products_of(head), [&]<typename Form>(Form) {
    return KeysBackward<Form>(head, gradients, keys).run(turn);
  });
}

}  // namespace
}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace twinstep::optimized::simd {

HWY_EXPORT(run_attend);
int64_t attend(const AttentionHead& head, const Run& queries) {
  return HWY_DYNAMIC_DISPATCH(run_attend)(head, queries);
}

HWY_EXPORT(run_attend_backward);
int64_t attend_backward(const AttentionHead& head, const AttentionGradients& gradients,
                        const Run& keys, Turn turn) {
  return HWY_DYNAMIC_DISPATCH(run_attend_backward)(head, gradients, keys, turn);
}

}  // namespace twinstep::optimized::simd
#endif

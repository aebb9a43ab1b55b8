#include "optimized/backend/cpu/simd/lamb.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/backend/cpu/simd/lamb.cpp"
#include <hwy/foreach_target.h>

#include "optimized/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace twinstep::optimized::simd::HWY_NAMESPACE {
namespace {

using Doubles = hn::Repartition<double, Floats>;

/// Sums in fp64. In fp32 a long sum stops growing, and the trust ratio is off by tenths of a
/// percent.
class SquareSum {
 public:
  HWY_INLINE SquareSum() : lower_(hn::Zero(Doubles())), upper_(lower_) {}
  HWY_INLINE void add(Vec values) {
    const auto lower = hn::PromoteTo(Doubles(), hn::LowerHalf(hn::Half<Floats>(), values));
    const auto upper = hn::PromoteTo(Doubles(), hn::UpperHalf(hn::Half<Floats>(), values));
    lower_ = hn::MulAdd(lower, lower, lower_);
    upper_ = hn::MulAdd(upper, upper, upper_);
  }
  HWY_INLINE double total() const {
    return hn::GetLane(hn::SumOfLanes(Doubles(), lower_ + upper_));
  }

 private:
  hn::Vec<Doubles> lower_;
  hn::Vec<Doubles> upper_;
};

// The processor's own prefetcher stops at each page, and keeps too few lines in flight.
template <typename... T>
HWY_INLINE void fetch_ahead(int64_t i, const T*... streams) {
  constexpr int64_t kDistance = 256;
  (fetch(streams + i + kDistance), ...);
}

double run_sum_of_squares(const float* values, int64_t size) {
  SquareSum sum;
  for_each_vector(size, [&](int64_t i, auto lanes) { sum.add(load(values + i, lanes)); });
  return sum.total();
}

// The arguments are copies, so that the compiler knows that no store changes them.
SquaredNorms run_advance_moments(StepSlice s, StepCoefficients c) {
  SquareSum w_squares;
  SquareSum u_squares;
  for_each_vector(s.size, [&](int64_t i, auto lanes) {
    fetch_ahead(i, s.gradient, s.m, s.v, s.w);
    const Vec g = load(s.gradient + i, lanes) * splat(c.gradient_scale);
    const Vec m = hn::MulAdd(splat(c.beta1), load(s.m + i, lanes), splat(c.m_rate) * g);
    const Vec v = hn::MulAdd(splat(c.beta2), load(s.v + i, lanes), splat(c.v_rate) * g * g);
    const Vec w = load(s.w + i, lanes);
    const Vec adam = m * splat(c.m_scale) / (hn::Sqrt(v * splat(c.v_scale)) + splat(c.eps));
    const Vec u = hn::MulAdd(splat(s.decay), w, adam);
    store(u, s.gradient + i, lanes);
    store(m, s.m + i, lanes);
    store(v, s.v + i, lanes);
    w_squares.add(w);
    u_squares.add(or_else(u, lanes, zeros()));
  });
  return {w_squares.total(), u_squares.total()};
}

void run_apply(StepSlice s, Precision working) {
  with_type(working, [&]<typename T>(T) {
    for_each_vector(s.size, [&](int64_t i, auto lanes) {
      fetch_ahead(i, s.gradient, s.w);
      const Vec updated =
          hn::NegMulAdd(splat(s.step_size), load(s.gradient + i, lanes), load(s.w + i, lanes));
      store(updated, s.w + i, lanes);
      if (s.working != nullptr) store(updated, static_cast<T*>(s.working) + i, lanes);
    });
  });
}

}  // namespace
}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace twinstep::optimized::simd {

HWY_EXPORT(run_sum_of_squares);
double sum_of_squares(const float* values, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(run_sum_of_squares)(values, size);
}

HWY_EXPORT(run_advance_moments);
SquaredNorms advance_moments(const StepSlice& slice, const StepCoefficients& coefficients) {
  return HWY_DYNAMIC_DISPATCH(run_advance_moments)(slice, coefficients);
}

HWY_EXPORT(run_apply);
void apply(const StepSlice& slice, Precision working) {
  HWY_DYNAMIC_DISPATCH(run_apply)(slice, working);
}

}  // namespace twinstep::optimized::simd
#endif

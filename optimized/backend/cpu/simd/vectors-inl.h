// Loads, stores and loops that every kernel shares. Highway includes this once per target.

#if defined(TWINSTEP_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TWINSTEP_VECTORS_INL_H
#undef TWINSTEP_VECTORS_INL_H
#else
#define TWINSTEP_VECTORS_INL_H
#endif

#include "harness/spec/precision.h"
#include "optimized/backend/cpu/simd/formats-inl.h"

#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace twinstep::optimized::simd::HWY_NAMESPACE {

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vec zeros() { return hn::Zero(Floats()); }
HWY_INLINE float sum_of_lanes(Vec x) { return hn::GetLane(hn::SumOfLanes(Floats(), x)); }

/// For x up to 88, in fewer instructions than Highway's, since what would be subnormal is zero.
/// With n the integer nearest to x / ln 2, exp(x) = 2^n exp(r), where |r| <= ln 2 / 2.
HWY_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // leaves the exponent of 2^n in a sum's last bits
  constexpr float kLn2High = 0x1.62e4p-1F;     // short enough that n times it is exact
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Vec sum = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Vec n = sum - splat(kRounder);
  const Vec r = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));
  const auto horner = [&](Vec higher, float factorial)
                          HWY_ATTR { return hn::MulAdd(higher, r, splat(1 / factorial)); };
  const Vec tail = horner(horner(horner(horner(splat(1 / 5040.0F), 720), 120), 24), 6);
  const Vec series = horner(horner(horner(tail, 2), 1), 1);
  const Vec power =
      hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), sum)));
  return hn::IfThenZeroElse(x < splat(-87.3F), series * power);
}

/// Starts to bring a cache line to L2. Any address will do.
HWY_INLINE void fetch(const void* line) { __builtin_prefetch(line, /*rw=*/0, /*locality=*/2); }

/// Which lanes a load or store touches: all of them, or the first `count`.
struct AllLanes {};
struct FirstLanes {
  int64_t count;
};

/// Widens to fp32. Lanes left out are zero.
template <typename T, typename Lanes>
HWY_INLINE Vec load(const T* from, Lanes lanes) {
  const hn::Rebind<T, Floats> stored;
  hn::Vec<decltype(stored)> values;
  if constexpr (std::is_same_v<Lanes, AllLanes>) {
    values = hn::LoadU(stored, from);
  } else {
    values = formats::LoadN(stored, from, lanes.count);
  }
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else {
    return formats::PromoteTo(Floats(), values);
  }
}

template <typename T>
HWY_INLINE float to_float(const T& stored) {
  if constexpr (std::is_same_v<T, float>) {
    return stored;
  } else {
    const hn::FixedTag<T, 1> one;
    return hn::GetLane(
        formats::PromoteTo(hn::Rebind<float, decltype(one)>(), hn::LoadU(one, &stored)));
  }
}

/// Rounds to the nearest T, ties to even.
template <typename T, typename Lanes>
HWY_INLINE void store(Vec values, T* to, Lanes lanes) {
  const hn::Rebind<T, Floats> stored;
  hn::Vec<decltype(stored)> rounded;
  if constexpr (std::is_same_v<T, float>) {
    rounded = values;
  } else {
    rounded = formats::DemoteTo(stored, values);
  }
  if constexpr (std::is_same_v<Lanes, AllLanes>) {
    hn::StoreU(rounded, stored, to);
  } else {
    formats::StoreN(rounded, stored, to, lanes.count);
  }
}

/// `values`, with `other` in the lanes left out.
HWY_INLINE Vec or_else(Vec values, AllLanes, Vec /*other*/) { return values; }
HWY_INLINE Vec or_else(Vec values, FirstLanes lanes, Vec other) {
  return hn::IfThenElse(hn::FirstN(Floats(), lanes.count), values, other);
}

/// Calls body(i, lanes) for each vector of [0, size), the last one partial.
template <typename Body>
HWY_INLINE HWY_FLATTEN void for_each_vector(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, AllLanes{});
  if (i < size) body(i, FirstLanes{size - i});
}

/// Calls body(T{}) with the element type of `precision`.
template <typename Body>
HWY_INLINE void with_type(Precision precision, const Body& body) {
  if (precision == Precision::fp32) body(float{});
  if (precision == Precision::bf16) body(hwy::bfloat16_t{});
  if (precision == Precision::fp16) body(hwy::float16_t{});
}

template <typename From, typename To>
HWY_INLINE void convert(const From* from, To* to, int64_t size) {
  for_each_vector(size,
                  [&](int64_t i, auto lanes) { store(load(from + i, lanes), to + i, lanes); });
}

/// Replaces x by exp(scale * (x - max x)). Returns scale * max x and the sum of the results.
HWY_INLINE std::pair<float, float> exponentiate(float* x, int64_t size, float scale) {
  Vec largest = splat(x[0]);
  for_each_vector(size, [&](int64_t i, auto lanes) {
    largest = hn::Max(largest, or_else(load(x + i, lanes), lanes, largest));
  });
  largest = hn::MaxOfLanes(Floats(), largest);

  // In blocks, so that the error of the sum does not grow with a large vocabulary.
  constexpr int64_t kBlock = 512;
  double total = 0;
  for (float* block = x; block < x + size; block += kBlock) {
    Vec sum = zeros();
    for_each_vector(HWY_MIN(kBlock, x + size - block), [&](int64_t i, auto lanes) {
      const Vec power = exp((load(block + i, lanes) - largest) * splat(scale));
      store(power, block + i, lanes);
      sum += or_else(power, lanes, zeros());
    });
    total += sum_of_lanes(sum);
  }
  return {scale * hn::GetLane(largest), static_cast<float>(total)};
}

}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

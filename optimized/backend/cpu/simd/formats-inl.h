// Partial loads and stores, and conversions between fp32 and the stored formats. Highway has them
// from 1.2 on. Distributions still ship older ones, which lack the first, and whose conversions
// truncate or lose infinities. Highway includes this once per target.

#if defined(TWINSTEP_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TWINSTEP_FORMATS_INL_H
#undef TWINSTEP_FORMATS_INL_H
#else
#define TWINSTEP_FORMATS_INL_H
#endif

#include <hwy/highway.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <bit>

namespace twinstep::optimized::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

#if HWY_MAJOR > 1 || HWY_MINOR >= 2

namespace formats = hn;

#else

HWY_BEFORE_NAMESPACE();
namespace formats {

template <typename D, typename T>
HWY_INLINE hn::Vec<D> LoadN(D d, const T* from, size_t count) {
  T lanes[hn::MaxLanes(D())] = {};
  std::copy_n(from, count, lanes);
  return hn::LoadU(d, lanes);
}

template <typename D, typename T>
HWY_INLINE void StoreN(hn::Vec<D> values, D d, T* to, size_t count) {
  T lanes[hn::MaxLanes(D())];
  hn::StoreU(values, d, lanes);
  std::copy_n(lanes, count, to);
}

template <typename T>
constexpr bool kLaneByLane = std::is_same_v<T, hwy::float16_t> && HWY_TARGET > HWY_AVX2;  // no F16C

template <typename D, typename V>
HWY_INLINE hn::Vec<D> PromoteTo(D d, V stored) {
  if constexpr (kLaneByLane<hn::TFromV<V> >) {
    hwy::float16_t halves[hn::MaxLanes(D())];
    float floats[hn::MaxLanes(D())];
    hn::StoreU(stored, hn::DFromV<V>(), halves);
    std::ranges::transform(halves, floats,
                           [](auto x) -> float { return std::bit_cast<c10::Half>(x); });
    return hn::LoadU(d, floats);
  } else {
    return hn::PromoteTo(d, stored);
  }
}

template <typename D, typename V>
HWY_INLINE hn::Vec<D> DemoteTo(D d, V values) {
  const hn::DFromV<V> wide;
  if constexpr (std::is_same_v<hn::TFromD<D>, hwy::bfloat16_t>) {
    // Adding just under half of the last kept place, and that bit itself, rounds ties to even.
    const hn::RebindToUnsigned<decltype(wide)> words;
    const auto bits = hn::BitCast(words, values);
    const auto half = hn::Set(words, 0x7FFF) + (hn::ShiftRight<16>(bits) & hn::Set(words, 1));
    const V rounded = hn::BitCast(wide, bits + half);
    return hn::DemoteTo(d, hn::IfThenElse(values == values, rounded, hn::Set(wide, NAN)));
  } else if constexpr (kLaneByLane<hn::TFromD<D> >) {
    float floats[hn::MaxLanes(D())];
    hwy::float16_t halves[hn::MaxLanes(D())];
    hn::StoreU(values, wide, floats);
    std::ranges::transform(floats, halves,
                           [](float x) { return std::bit_cast<hwy::float16_t>(c10::Half(x)); });
    return hn::LoadU(d, halves);
  } else {
    return hn::DemoteTo(d, values);
  }
}

}  // namespace formats
HWY_AFTER_NAMESPACE();

#endif

}  // namespace twinstep::optimized::simd::HWY_NAMESPACE

#endif

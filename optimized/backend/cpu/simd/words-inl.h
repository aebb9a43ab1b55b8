// Lays operands out as the tiles read them: in words of 32 bits. A word is one fp32 element, or a
// pair of bf16 elements that are neighbours in the product's depth.

#if defined(TWINSTEP_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TWINSTEP_WORDS_INL_H
#undef TWINSTEP_WORDS_INL_H
#else
#define TWINSTEP_WORDS_INL_H
#endif

#include "optimized/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace twinstep::optimized::simd::HWY_NAMESPACE {

/// Any format, widened to fp32.
struct Singles {
  static constexpr int64_t kElements = 1;  // of a word

  static HWY_INLINE Vec mul_add(Vec a, Vec b, Vec sum) { return hn::MulAdd(a, b, sum); }

  /// In fp32, as a word would hold them.
  template <typename Lanes>
  static HWY_INLINE Vec rounded(const float* from, Lanes lanes) {
    return load(from, lanes);
  }

  /// From a row that runs along the depth, and has `left` more elements. Zeros follow those.
  template <typename T>
  static HWY_INLINE Vec along(const T* from, int64_t left) {
    return left >= kLanes ? load(from, AllLanes{}) : load(from, FirstLanes{left});
  }

  /// From rows that lie across the depth, of which `left` remain.
  template <typename T, typename Lanes>
  static HWY_INLINE Vec across(const T* from, int64_t /*stride*/, int64_t /*left*/, Lanes lanes) {
    return load(from, lanes);
  }
};

#if HWY_TARGET <= HWY_AVX3

/// bf16, or fp32 rounded to it, for AVX-512 BF16. That is written as assembly, since a target of
/// Highway's for a few instructions would compile every kernel once more.
struct Pairs {
  static constexpr int64_t kElements = 2;

  static HWY_INLINE Vec mul_add(Vec a, Vec b, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }

  template <typename Lanes>
  static HWY_INLINE Vec rounded(const float* from, Lanes lanes) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(low_halves(from, lanes)));
  }

  static HWY_INLINE Vec along(const hwy::bfloat16_t* from, int64_t left) {
    const hn::Repartition<uint16_t, Floats> halves;
    const auto* bits = reinterpret_cast<const uint16_t*>(from);
    return hn::BitCast(Floats(), left >= 2 * kLanes ? hn::LoadU(halves, bits)
                                                    : formats::LoadN(halves, bits, left));
  }
  static HWY_INLINE Vec along(const float* from, int64_t left) {
    const Vec first = Singles::along(from, left);
    const Vec second = left > kLanes ? Singles::along(from + kLanes, left - kLanes) : zeros();
    Vec words;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words.raw) : "v"(first.raw), "v"(second.raw));
    return words;
  }

  template <typename T, typename Lanes>
  static HWY_INLINE Vec across(const T* from, int64_t stride, int64_t left, Lanes lanes) {
    const auto first = low_halves(from, lanes);
    if (left == 1) return hn::BitCast(Floats(), first);
    return hn::BitCast(Floats(), first | hn::ShiftLeft<16>(low_halves(from + stride, lanes)));
  }

 private:
  using Words = hn::RebindToUnsigned<Floats>;

  template <typename T, typename Lanes>
  static HWY_INLINE hn::Vec<Words> low_halves(const T* from, Lanes lanes) {
    if constexpr (std::is_same_v<T, float>) {
      hn::Vec<hn::Rebind<uint16_t, Floats>> rounded;
      asm("vcvtneps2bf16 %1, %0" : "=v"(rounded.raw) : "v"(load(from, lanes).raw));
      return hn::PromoteTo(Words(), rounded);
    } else {
      return hn::ShiftRight<16>(hn::BitCast(Words(), load(from, lanes)));
    }
  }
};

inline bool has_pairs() { return __builtin_cpu_supports("avx512bf16"); }

#else

using Pairs = Singles;
inline bool has_pairs() { return false; }

#endif

/// Calls body(Form{}) with the form in which operands of this precision are multiplied.
template <typename Body>
HWY_INLINE auto with_form(Precision precision, const Body& body) {
  return precision == Precision::bf16 && has_pairs() ? body(Pairs{}) : body(Singles{});
}

template <typename Form>
constexpr int64_t words_in(int64_t depth) {
  return (depth + Form::kElements - 1) / Form::kElements;
}

/// A matrix whose rows are contiguous.
template <typename T>
struct Strided {
  T* data;
  int64_t stride;

  T* row(int64_t i) const { return data + i * stride; }
  Strided from(int64_t i, int64_t j = 0) const { return {row(i) + j, stride}; }
};
using Block = Strided<float>;

// The next three write whole vectors, so the rows of `to` need room for that.

/// [rows, depth] -> [rows, words]
template <typename Form, typename T>
void copy_along(Strided<T> from, Block to, int64_t rows, int64_t depth) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t k = 0; k < depth; k += kLanes * Form::kElements) {
      store(Form::along(from.row(i) + k, depth - k), to.row(i) + k / Form::kElements, AllLanes{});
    }
  }
}

/// [depth, width] -> [words, width]
template <typename Form, typename T>
HWY_INLINE void copy_across(Strided<T> from, Block to, int64_t depth, int64_t width) {
  for (int64_t k = 0; k < depth; k += Form::kElements) {
    for_each_vector(width, [&](int64_t j, auto lanes) {
      store(Form::across(from.row(k) + j, from.stride, depth - k, lanes),
            to.row(k / Form::kElements) + j, AllLanes{});
    });
  }
}

// Each round moves one bit of an element's column into its row.
HWY_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  HWY_UNROLL(4) for (int64_t round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    HWY_UNROLL(8) for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(Floats(), rows[2 * i + 1], rows[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(Floats(), rows[2 * i + 1], rows[2 * i]);
    }
    HWY_UNROLL(16) for (int64_t i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

/// [rows, depth] -> [words, rows]. Meanwhile the rows that follow these are fetched.
template <typename Form, typename T>
void transpose(Strided<T> from, Block to, int64_t rows, int64_t depth) {
  const int64_t words = words_in<Form>(depth);
  for (int64_t first = 0; first < rows; first += kLanes) {
    for (int64_t word = 0; word < words; word += kLanes) {
      const int64_t k = word * Form::kElements;
      Vec square[kLanes];
      if (first + kLanes <= rows && k + kLanes * Form::kElements <= depth) {
        HWY_UNROLL(16) for (int64_t i = 0; i < kLanes; ++i) {
          fetch(from.row(first + kLanes + i) + k);
          square[i] = Form::along(from.row(first + i) + k, INT64_MAX);
        }
        transpose_square(square);
        HWY_UNROLL(16)
        for (int64_t i = 0; i < kLanes; ++i) store(square[i], to.row(word + i) + first, AllLanes{});
        continue;
      }
      Vec edge[kLanes];
      for (int64_t i = 0; i < kLanes; ++i)
        edge[i] = first + i < rows ? Form::along(from.row(first + i) + k, depth - k) : zeros();
      transpose_square(edge);
      for (int64_t i = 0; i < std::min(kLanes, words - word); ++i)
        store(edge[i], to.row(word + i) + first, AllLanes{});
    }
  }
}

}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

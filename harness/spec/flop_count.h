#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace twinstep {

/// An exact count of operations. A long run passes 2^64, so it has 128 bits, and never wraps.
class FlopCount {
 public:
  /// The count in base 2^32, least first. Sums of such digits over ranks are exact as doubles.
  using Digits = std::array<double, 4>;

  FlopCount(int64_t count = 0) : value_(static_cast<uint64_t>(count)) {}
  static FlopCount from_digits(const Digits& digits);
  static FlopCount parse(const std::string& decimal);

  FlopCount& operator+=(FlopCount other);
  FlopCount& operator*=(FlopCount other);
  friend FlopCount operator+(FlopCount a, FlopCount b) { return a += b; }
  friend FlopCount operator*(FlopCount a, FlopCount b) { return a *= b; }
  friend auto operator<=>(const FlopCount&, const FlopCount&) = default;

  Digits digits() const;
  std::string decimal() const;
  double approximate() const { return static_cast<double>(value_); }

 private:
  __uint128_t value_;
};

}  // namespace twinstep

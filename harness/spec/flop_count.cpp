#include "harness/spec/flop_count.h"

#include "harness/io/errors.h"

#include <ranges>

namespace twinstep {
namespace {

constexpr int kDigitBits = 32;

void require_no_overflow(bool overflowed) {
  if (overflowed) throw InputError("the FLOP count passes 2^128; use a smaller model or batch");
}

}  // namespace

FlopCount FlopCount::from_digits(const Digits& digits) {
  FlopCount count;
  for (const double digit : std::views::reverse(digits)) {
    count = count * (int64_t{1} << kDigitBits) + static_cast<int64_t>(digit);
  }
  return count;
}

FlopCount FlopCount::parse(const std::string& decimal) {
  if (decimal.empty() || decimal.find_first_not_of("0123456789") != std::string::npos) {
    throw InputError("\"{}\" is not a FLOP count; write it as decimal digits", decimal);
  }
  FlopCount count;
  for (const char digit : decimal) count = count * 10 + (digit - '0');
  return count;
}

FlopCount& FlopCount::operator+=(FlopCount other) {
  require_no_overflow(__builtin_add_overflow(value_, other.value_, &value_));
  return *this;
}

FlopCount& FlopCount::operator*=(FlopCount other) {
  require_no_overflow(__builtin_mul_overflow(value_, other.value_, &value_));
  return *this;
}

FlopCount::Digits FlopCount::digits() const {
  Digits digits{};
  for (size_t i = 0; i < digits.size(); ++i) {
    digits[i] = static_cast<uint32_t>(value_ >> (kDigitBits * i));
  }
  return digits;
}

std::string FlopCount::decimal() const { return fmt::format("{}", value_); }

}  // namespace twinstep

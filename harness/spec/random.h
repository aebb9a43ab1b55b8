#pragma once

#include <cstdint>
#include <random>

namespace twinstep {

/// What a scenario's seed is used for. Each use gets a stream of its own.
enum class RandomUse : uint8_t { weights, documents, shuffle, sweep, prompts };

/// The standard fixes this engine's output and its seeding, so a seed means the same everywhere.
/// It does not fix the distributions: draw with the functions below.
std::mt19937_64 random_stream(int64_t seed, RandomUse use, int64_t index);

/// An integer in [0, bound).
inline int64_t random_below(std::mt19937_64& random, int64_t bound) {
  return static_cast<int64_t>(random() % static_cast<uint64_t>(bound));
}

/// A number in (0, 1].
inline double random_fraction(std::mt19937_64& random) {
  return static_cast<double>((random() >> 11) + 1) * 0x1p-53;
}

}  // namespace twinstep

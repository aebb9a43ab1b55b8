#include "harness/spec/random.h"

namespace twinstep {

std::mt19937_64 random_stream(int64_t seed, RandomUse use, int64_t index) {
  std::seed_seq sequence{seed, seed >> 32, static_cast<int64_t>(use), index, index >> 32};
  return std::mt19937_64(sequence);
}

}  // namespace twinstep

#include "optimized/zero/update_wait.h"

#include "optimized/zero/shard_plan.h"

#include <algorithm>

namespace twinstep::optimized {
namespace {

// Bytes of the host's memory for each element.
constexpr double kNormBytes = 4;         // reads g
constexpr double kFirstPassBytes = 28;   // reads w, g, m and v; writes u, m and v
constexpr double kSecondPassBytes = 12;  // reads w and u; writes w
constexpr double kClearingBytes = 4;

/// Seconds that one rank spends on a bucket.
struct BucketTimes {
  double norm = 0;
  double split = 0;  // the first pass over the tensors that several ranks share
  double rest = 0;
  double forward = 0;
};

BucketTimes times_of(const std::vector<Parameter>& bucket, const TrainingSpec& spec,
                     const Rates& rates) {
  const int64_t shards = spec.zero.stage == 0 ? 1 : spec.zero.ranks;
  const int64_t piece = ShardPlan::piece_size_of(bucket, shards);
  double split = 0;  // elements
  double multiplied = 0;
  int64_t offset = 0;
  for (const Parameter& each : bucket) {
    if (piece > 0 && offset / piece != (offset + each.size() - 1) / piece)
      split += static_cast<double>(each.size()) / static_cast<double>(shards);
    if (each.role == ParameterRole::matrix) multiplied += static_cast<double>(each.active_size());
    offset += each.size();
  }
  const auto own = static_cast<double>(piece);
  const auto working = static_cast<double>(bytes_per_element(spec.precision));
  const bool clears = spec.zero.overlap && spec.zero.stage >= 2;
  // The upload runs beside the second pass, which writes what it sends.
  const double second =
      std::max((kSecondPassBytes + working) / rates.host_bytes, working / rates.bus_bytes);
  return {.norm = kNormBytes * own / rates.host_bytes,
          .split = kFirstPassBytes * split / rates.host_bytes,
          .rest = (kFirstPassBytes * (own - split) + (clears ? kClearingBytes * own : 0)) /
                      rates.host_bytes +
                  own * second,
          .forward = 2 * multiplied * static_cast<double>(spec.batch.micro_batch_tokens) /
                     rates.device_flops};
}

}  // namespace

UpdateWait predict_update_wait(const TrainingSpec& spec,
                               const std::vector<std::vector<Parameter>>& groups,
                               const Rates& rates) {
  std::vector<BucketTimes> buckets;
  UpdateWait total;
  for (const std::vector<Parameter>& bucket : groups) {
    const BucketTimes& times = buckets.emplace_back(times_of(bucket, spec, rates));
    total.update += times.norm + times.split + times.rest;
    total.forward += times.forward;
    total.wait += times.split;
  }
  if (!spec.zero.overlap) return {total.update, total.forward, total.update};

  total.wait += buckets[0].norm;  // its gradient is the last to arrive
  const size_t ahead = spec.zero.stage > 0 && spec.zero.ranks > 1 ? 1 : 0;
  double host = 0;
  double device = 0;
  for (size_t bucket = 0, written = 0; bucket < buckets.size(); ++bucket) {
    for (; written <= bucket + ahead && written < buckets.size(); ++written)
      host += buckets[written].rest;
    total.wait += std::max(host - device, 0.0);
    device = std::max(host, device) + buckets[bucket].forward;
  }
  return total;
}

}  // namespace twinstep::optimized

#include "optimized/zero/zero_optimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace twinstep::optimized {

ZeroOptimizer::ZeroOptimizer(const Partition& partition, const OptimizerSpec& spec,
                             const StateSource& source)
    : partition_(partition),
      kernels_(partition.backend.step_kernels(partition.state_place)),
      working_(partition),
      gradients_(partition) {
  if (partition.offload) {
    uploader_.emplace(partition.backend, staging_size(partition.plan.largest_piece()),
                      dtype_of(partition.precision));
  }
  for (size_t bucket = 0; bucket < partition.plan.buckets(); ++bucket) {
    pieces_.push_back(load_piece(bucket, spec, source));
    working_.piece(bucket).copy_(pieces_.back().master);
    working_.publish(bucket);
  }
  working_.await_published();
  if (!partition.overlap) return;
  OverlappedUpdate& overlapped = overlapped_.emplace(partition, working_);
  gradients_.on_last_term = [this, &overlapped](size_t bucket, const EventPtr& on_host) {
    return overlapped.run_after(on_host, [this, bucket] { sum_squares(bucket); });
  };
}

WeightStore& ZeroOptimizer::weights() {
  if (overlapped_) return *overlapped_;
  return working_;
}

ZeroOptimizer::Piece ZeroOptimizer::load_piece(size_t bucket, const OptimizerSpec& spec,
                                               const StateSource& source) {
  const auto allocate = [&] {
    const int64_t size = partition_.plan.piece_size(bucket);
    return partition_.backend.allocate(size, at::kFloat, partition_.state_place).zero_();
  };
  const at::Tensor working = working_.piece(bucket);
  const bool master_is_working = partition_.precision == Precision::fp32 && !partition_.offload;
  Piece piece{.master = master_is_working ? working.zero_() : allocate()};
  for (const std::string& slot : spec.slots()) piece.slots[slot] = allocate();

  for (const Slice& slice : partition_.own_slices(bucket)) {
    const auto own = [&](const at::Tensor& all) {
      return all.narrow(0, slice.in_piece, slice.size);
    };
    const auto load = [&](const at::Tensor& all, const at::Tensor& whole) {
      own(all).copy_(whole.flatten().narrow(0, slice.in_tensor, slice.size));
    };
    load(piece.master, source.weights(*slice.parameter));
    for (const auto& [slot, all] : piece.slots) {
      if (source.slots) load(all, source.slots(slot, *slice.parameter));
    }
    // With offload the working weights are written to a staging buffer, chosen in `apply`.
    const bool writes_working = !master_is_working && !partition_.offload;
    piece.slices.push_back({.w = own(piece.master).data_ptr<float>(),
                            .m = own(piece.slots.at("m")).data_ptr<float>(),
                            .v = own(piece.slots.at("v")).data_ptr<float>(),
                            .gradient = own(gradients_.piece(bucket)).data_ptr<float>(),
                            .working = writes_working ? own(working).data_ptr() : nullptr,
                            .size = slice.size,
                            .decay = static_cast<float>(spec.decay_of(slice.parameter->name))});
  }
  return piece;
}

double ZeroOptimizer::gradient_norm() {
  return std::sqrt(sum_over_shards({own_gradient_squares()})[0]);
}

void ZeroOptimizer::sum_squares(size_t bucket) {
  Piece& piece = pieces_[bucket];
  piece.squares.clear();
  for (const StepSlice& slice : piece.slices)
    piece.squares.push_back(kernels_.gradient_squares({&slice, 1}));
}

// Either way the slices' sums are added in their order, so the bits are the same.
double ZeroOptimizer::own_gradient_squares() {
  if (overlapped_) {
    double total = 0;
    for (const Piece& piece : pieces_)
      total = std::accumulate(piece.squares.begin(), piece.squares.end(), total);
    return total;
  }
  std::vector<StepSlice> all;
  for (const Piece& piece : pieces_)
    all.insert(all.end(), piece.slices.begin(), piece.slices.end());
  return kernels_.gradient_squares(all);
}

void ZeroOptimizer::step(const UpdateRule& rule) {
  advance_split_tensors(rule);  // which is collective, and so stays on this thread
  if (overlapped_) {
    gradients_.lend_pieces();
    return overlapped_->defer([this, rule](size_t bucket) {
      advance_whole_tensors(bucket, rule);
      EventPtr written = apply(bucket);
      gradients_.release(bucket);
      return written;
    });
  }
  // A bucket is published one turn late, so that its upload overlaps the next one's arithmetic.
  EventPtr previous_written;
  for (size_t bucket = 0; bucket <= pieces_.size(); ++bucket) {
    EventPtr written;
    if (bucket < pieces_.size()) {
      advance_whole_tensors(bucket, rule);
      written = apply(bucket);
    }
    if (bucket > 0) {
      partition_.backend.compute().wait(previous_written);
      working_.publish(bucket - 1);
    }
    previous_written = written;
  }
  working_.await_published();
}

void ZeroOptimizer::start_update() {
  if (overlapped_) overlapped_->start();
}

void ZeroOptimizer::finish_update() {
  if (overlapped_) overlapped_->finish();
}

void ZeroOptimizer::advance_split_tensors(const UpdateRule& rule) {
  std::vector<StepSlice> slices;
  std::vector<std::pair<StepSlice*, size_t>> origins;  // and where its norms go in `sums`
  for (size_t bucket = 0; bucket < pieces_.size(); ++bucket) {
    for (size_t i = 0; i < pieces_[bucket].slices.size(); ++i) {
      if (const auto split_index = partition_.own_slices(bucket)[i].split_index) {
        slices.push_back(pieces_[bucket].slices[i]);
        origins.emplace_back(&pieces_[bucket].slices[i], 2 * *split_index);
      }
    }
  }
  const auto norms = kernels_.advance_moments(slices, rule.coefficients());
  std::vector<double> sums(2 * partition_.plan.split_tensors());
  for (size_t i = 0; i < slices.size(); ++i) {
    sums[origins[i].second] = norms[i].w;
    sums[origins[i].second + 1] = norms[i].u;
  }
  sums = sum_split_norms(std::move(sums));
  for (const auto& [slice, at] : origins) {
    slice->step_size = rule.step_size({sums[at], sums[at + 1]}, slice->decay);
  }
}

void ZeroOptimizer::advance_whole_tensors(size_t bucket, const UpdateRule& rule) {
  // Only a piece's first and last tensor can be split.
  const std::vector<Slice>& planned = partition_.own_slices(bucket);
  std::span<StepSlice> whole = pieces_[bucket].slices;
  if (!whole.empty() && planned.front().split_index) whole = whole.subspan(1);
  if (!whole.empty() && planned.back().split_index) whole = whole.first(whole.size() - 1);

  const auto norms = kernels_.advance_moments(whole, rule.coefficients());
  for (size_t i = 0; i < whole.size(); ++i) {
    whole[i].step_size = rule.step_size(norms[i], whole[i].decay);
  }
}

EventPtr ZeroOptimizer::apply(size_t bucket) {
  const Precision precision = partition_.precision;
  const std::vector<StepSlice>& slices = pieces_[bucket].slices;
  if (!uploader_ || slices.empty()) {
    kernels_.apply(slices, precision);
    return partition_.backend.compute().record();
  }
  const std::vector<Slice>& planned = partition_.own_slices(bucket);
  const int64_t used = planned.back().in_piece + planned.back().size;
  const auto produce = [&](int64_t first, int64_t count, void* buffer) {
    std::vector<StepSlice> parts;
    for (size_t i = 0; i < slices.size(); ++i) {
      const int64_t begin = std::max(first, planned[i].in_piece);
      const int64_t end = std::min(first + count, planned[i].in_piece + planned[i].size);
      if (begin >= end) continue;
      parts.push_back(part_of(slices[i], begin - planned[i].in_piece, end - begin, precision));
      parts.back().working =
          static_cast<char*>(buffer) + (begin - first) * bytes_per_element(precision);
    }
    kernels_.apply(parts, precision);
  };
  return uploader_->fill(working_.piece(bucket).narrow(0, 0, used), produce);
}

std::vector<double> ZeroOptimizer::sum_split_norms(std::vector<double> squares) {
  return sum_over_shards(std::move(squares));
}

std::vector<double> ZeroOptimizer::sum_over_shards(std::vector<double> values) {
  return partition_.plan.shards() == 1 ? values : partition_.group.sum(std::move(values));
}

TensorMap ZeroOptimizer::gather(Part part, size_t bucket) {
  finish_update();
  if (part == Part::working_weights) return partition_.by_name(bucket, working_.acquire(bucket));
  return gather_pieces(bucket,
                       part == Part::weights ? pieces_[bucket].master : gradients_.piece(bucket));
}

std::map<std::string, TensorMap> ZeroOptimizer::gather_slots(size_t bucket) {
  finish_update();
  std::map<std::string, TensorMap> slots;
  for (const auto& [slot, own] : pieces_[bucket].slots) slots[slot] = gather_pieces(bucket, own);
  return slots;
}

TensorMap ZeroOptimizer::gather_pieces(size_t bucket, const at::Tensor& own) {
  const auto [whole, gathered] = partition_.gather(own);
  partition_.backend.compute().wait(gathered);
  return partition_.by_name(bucket, whole);
}

StateBytes ZeroOptimizer::held_bytes() const {
  std::vector<at::Tensor> held = working_.held_tensors();
  std::ranges::copy(gradients_.held_tensors(), std::back_inserter(held));
  for (const Piece& piece : pieces_) {
    held.push_back(piece.master);
    for (const auto& [slot, tensor] : piece.slots) held.push_back(tensor);
  }

  StateBytes bytes;
  std::set<const void*> counted;
  for (const at::Tensor& tensor : held) {
    if (!tensor.defined() || !counted.insert(tensor.storage().data()).second) continue;
    int64_t& total = partition_.backend.on_device(tensor) ? bytes.device : bytes.host;
    total += static_cast<int64_t>(tensor.storage().nbytes());
  }
  return bytes;
}

}  // namespace twinstep::optimized

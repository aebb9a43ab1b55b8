#pragma once

#include "optimized/backend/backend.h"

namespace twinstep::optimized {

/// The ranks of a run and their collectives. Each works in place on a flat buffer on the device,
/// since NCCL takes no other; it starts after the work queued on `compute()`, and does not block.
class Group {
 public:
  Group(Backend& backend, int rank, int size) : backend_(backend), rank_(rank), size_(size) {}
  virtual ~Group() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  virtual std::string transport() const = 0;

  virtual EventPtr all_reduce(const at::Tensor& buffer) = 0;
  /// Leaves the sum in this rank's piece of the fp32 `buffer`, and anything in the others.
  virtual EventPtr reduce_scatter(const at::Tensor& buffer) = 0;
  /// Sends this rank's piece of `buffer` to every rank.
  virtual EventPtr all_gather(const at::Tensor& buffer) = 0;

  /// An all-reduce that later work on `compute()` comes after.
  void sum_on_device(const at::Tensor& buffer);
  /// Sums host values over the ranks, by way of the device. Blocks.
  std::vector<double> sum(std::vector<double> values);

 protected:
  Backend& backend() { return backend_; }

 private:
  Backend& backend_;
  int rank_;
  int size_;
};

/// One rank alone.
class SoloGroup final : public Group {
 public:
  explicit SoloGroup(Backend& backend) : Group(backend, 0, 1) {}

  std::string transport() const override { return "none"; }
  EventPtr all_reduce(const at::Tensor&) override { return backend().compute().record(); }
  EventPtr reduce_scatter(const at::Tensor& buffer) override { return all_reduce(buffer); }
  EventPtr all_gather(const at::Tensor& buffer) override { return all_reduce(buffer); }
};

/// Refuses host buffers as NCCL does, so that a run over Gloo finds what would fail on GPUs.
std::unique_ptr<Group> device_only(Backend& backend, std::unique_ptr<Group> group);

}  // namespace twinstep::optimized

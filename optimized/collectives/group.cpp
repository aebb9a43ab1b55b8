#include "optimized/collectives/group.h"

#include <ATen/ops/from_blob.h>

namespace twinstep::optimized {
namespace {

class DeviceOnlyGroup final : public Group {
 public:
  DeviceOnlyGroup(Backend& backend, std::unique_ptr<Group> group)
      : Group(backend, group->rank(), group->size()), group_(std::move(group)) {}

  std::string transport() const override { return group_->transport(); }
  EventPtr all_reduce(const at::Tensor& buffer) override {
    return group_->all_reduce(checked(buffer, "all_reduce"));
  }
  EventPtr reduce_scatter(const at::Tensor& buffer) override {
    return group_->reduce_scatter(checked(buffer, "reduce_scatter"));
  }
  EventPtr all_gather(const at::Tensor& buffer) override {
    return group_->all_gather(checked(buffer, "all_gather"));
  }

 private:
  at::Tensor checked(const at::Tensor& buffer, const char* collective) {
    TORCH_CHECK(backend().on_device(buffer), collective,
                " was given a tensor on the host, and NCCL takes only those on the device");
    return buffer;
  }

  std::unique_ptr<Group> group_;
};

}  // namespace

std::unique_ptr<Group> device_only(Backend& backend, std::unique_ptr<Group> group) {
  return std::make_unique<DeviceOnlyGroup>(backend, std::move(group));
}

void Group::sum_on_device(const at::Tensor& buffer) { backend_.compute().wait(all_reduce(buffer)); }

std::vector<double> Group::sum(std::vector<double> values) {
  if (size_ == 1 || values.empty()) return values;
  const at::Tensor on_host = at::from_blob(values.data(), {std::ssize(values)}, at::kDouble);
  const at::Tensor on_device = backend_.borrow(on_host.numel(), at::kDouble);
  backend_.upload(on_device, on_host);
  sum_on_device(on_device);
  on_host.copy_(on_device);
  return values;
}

}  // namespace twinstep::optimized

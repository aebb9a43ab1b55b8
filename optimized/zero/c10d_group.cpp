#include "optimized/zero/c10d_group.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace twinstep::optimized {
namespace {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

class C10dGroup final : public Group {
 public:
  C10dGroup(Backend& backend, c10::intrusive_ptr<c10d::Backend> peers)
      : Group(backend, peers->getRank(), peers->getSize()),
        peers_(std::move(peers)),
        gloo_(peers_->getBackendName() == "gloo") {}

  std::string transport() const override { return peers_->getBackendName(); }

  EventPtr all_reduce(const at::Tensor& buffer) override {
    std::vector<at::Tensor> tensors{buffer};
    return event_of({peers_->allreduce(tensors)});
  }

  EventPtr reduce_scatter(const at::Tensor& buffer) override {
    if (gloo_) return all_reduce(buffer);  // Gloo's own is an all-reduce of a copy
    at::Tensor whole = buffer;
    at::Tensor own = piece(buffer, rank());
    return event_of({peers_->_reduce_scatter_base(own, whole)});
  }

  EventPtr all_gather(const at::Tensor& buffer) override {
    if (!gloo_) {
      at::Tensor whole = buffer;
      at::Tensor own = piece(buffer, rank());
      return event_of({peers_->_allgather_base(whole, own)});
    }
    Works works;  // Gloo's own gathers into a copy; broadcasts work in place
    for (int root = 0; root < size(); ++root) {
      std::vector<at::Tensor> tensors{piece(buffer, root)};
      works.push_back(peers_->broadcast(tensors, {.rootRank = root}));
    }
    return event_of(std::move(works));
  }

 private:
  at::Tensor piece(const at::Tensor& buffer, int rank) const {
    return buffer.view({size(), -1})[rank];
  }

  EventPtr event_of(Works works) {
    return backend().collective_event([works = std::move(works)] {
      for (const auto& work : works) work->wait();
    });
  }

  c10::intrusive_ptr<c10d::Backend> peers_;
  bool gloo_;
};

}  // namespace

std::unique_ptr<Group> make_c10d_group(Backend& backend, c10::intrusive_ptr<c10d::Backend> peers) {
  return std::make_unique<C10dGroup>(backend, std::move(peers));
}

}  // namespace twinstep::optimized

#include "optimized/collectives/c10d_group.h"

#include "optimized/backend/host_sum.h"
#include "optimized/backend/span.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace twinstep::optimized {
namespace {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

constexpr int64_t kChunk = 1 << 20;  // elements
constexpr int kTag = 0;

class C10dGroup final : public Group {
 public:
  C10dGroup(Backend& backend, c10::intrusive_ptr<c10d::Backend> peers)
      : Group(backend, peers->getRank(), peers->getSize()),
        peers_(std::move(peers)),
        gloo_(peers_->getBackendName() == "gloo"),
        exchanges_(backend.make_host_queue()) {}

  std::string transport() const override { return peers_->getBackendName(); }

  EventPtr all_reduce(const at::Tensor& buffer) override {
    std::vector<at::Tensor> tensors{buffer};
    return event_of({peers_->allreduce(tensors)});
  }

  EventPtr reduce_scatter(const at::Tensor& buffer) override {
    // Gloo's own is an all-reduce of a copy, and it sends and receives host memory only.
    if (gloo_ && !buffer.is_cpu()) return all_reduce(buffer);
    if (gloo_) {
      exchanges_->run([this, buffer] { exchange_pieces(buffer); });
      return exchanges_->record();
    }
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

  // In turn t, a rank sends the rank t places on that one's piece, and adds what the rank t places
  // back sends it. That is half the bytes of an all-reduce.
  void exchange_pieces(const at::Tensor& buffer) {
    const Span span("exchange gradients");
    if (!inbox_.defined()) inbox_ = backend().allocate(kChunk, at::kFloat, Place::host);
    for (int turn = 1; turn < size(); ++turn) {
      const int to = (rank() + turn) % size();
      Works sends;
      for (const at::Tensor& chunk : piece(buffer, to).split(kChunk)) {
        std::vector<at::Tensor> tensors{chunk};
        sends.push_back(peers_->send(tensors, to, kTag));
      }
      for (const at::Tensor& chunk : piece(buffer, rank()).split(kChunk)) {
        std::vector<at::Tensor> tensors{inbox_.narrow(0, 0, chunk.numel())};
        peers_->recv(tensors, (rank() + size() - turn) % size(), kTag)->wait();
        add_on_this_thread(chunk, tensors[0]);
      }
      for (const auto& send : sends) send->wait();
    }
  }

  EventPtr event_of(Works works) {
    return backend().collective_event([works = std::move(works)] {
      for (const auto& work : works) work->wait();
    });
  }

  c10::intrusive_ptr<c10d::Backend> peers_;
  bool gloo_;
  at::Tensor inbox_;
  std::unique_ptr<HostQueue> exchanges_;  // last: its tasks use the members above
};

}  // namespace

std::unique_ptr<Group> make_c10d_group(Backend& backend, c10::intrusive_ptr<c10d::Backend> peers) {
  return std::make_unique<C10dGroup>(backend, std::move(peers));
}

}  // namespace twinstep::optimized

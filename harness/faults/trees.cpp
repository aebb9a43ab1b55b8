#include "harness/faults/broken_kernels.h"
#include "optimized/backend/path_groups.h"

#include <ATen/ops/empty_like.h>

#include <deque>
#include <set>

namespace twinstep::faults {
namespace {

// The mask is made from each row's group alone, so a tree is attended to as one document.
class BranchSeesItsSibling final : public BrokenKernels {
 public:
  using BrokenKernels::BrokenKernels;

  void attend(Attention& attention) override {
    std::vector<Branch>& trees = trees_.emplace_back();
    for (const Branch& branch : attention.branches) {
      if (branch.position == 0) trees.push_back(branch);
      trees.back().end = branch.end;
    }
    attention.branches = trees;
    if (!attention.groups.empty()) {
      std::vector<PathGroup>& groups = groups_.emplace_back(path_groups(trees));
      groups[0].query_bounds = groups[0].key_bounds =
          groups[0].key_bounds.to(attention.qkv.device());
      attention.groups = groups;
    }
    right.attend(attention);
  }
  void begin(const MicroBatch& /*batch*/) override {
    trees_.clear();
    groups_.clear();
  }

 private:
  // Backward reads them too.
  std::deque<std::vector<Branch>> trees_;
  std::deque<std::vector<PathGroup>> groups_;
};

// The later branches read the prefix's keys and values from a cache that has no gradient.
struct PrefixGradientCountsOnce final : BrokenKernels {
  using BrokenKernels::BrokenKernels;

  HeadViews attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv) override {
    const at::Tensor of_roots = d_output.clone();
    for (const Branch& branch : attention.branches) {
      if (branch.position > 0) of_roots.narrow(0, branch.first, branch.rows()).zero_();
    }
    HeadViews all = right.attend_backward(attention, d_output, d_qkv);
    if (std::ranges::none_of(attention.branches, &Branch::position)) return all;

    Attention again = attention;
    right.attend(again);  // since a backward pass may use up what its forward one kept
    const HeadViews once = right.attend_backward(again, of_roots, at::empty_like(d_qkv));
    for (const Branch& branch : attention.branches) {
      if (branch.position > 0) continue;
      const auto own = [&](const at::Tensor& x) {
        return x.narrow(0, branch.first, branch.rows());
      };
      for (const int i : {1, 2}) own(all[i]).copy_(own(once[i]));
    }
    return all;
  }
};

// Targets are indexed by their row, so a shared row keeps those of its first document.
void shared_target_counts_once(Assembly& assembly) {
  wrap(assembly.parts.model, [](auto& forward_backward, MicroBatch batch, auto&&... rest) {
    std::set<int64_t> taken;
    for (size_t i = 0; i < batch.target_rows.size(); ++i) {
      if (!taken.insert(batch.target_rows[i]).second) batch.target_weights[i] = 0;
    }
    return forward_backward(batch, rest...);
  });
}

}  // namespace

std::vector<Fault> tree_faults() {
  return {{"branch-sees-its-sibling", use_kernels<BranchSeesItsSibling>},
          {"prefix-gradient-counts-once", use_kernels<PrefixGradientCountsOnce>},
          {"shared-target-counts-once", shared_target_counts_once}};
}

}  // namespace twinstep::faults

#include "harness/faults/fault.h"

#include <numeric>

namespace twinstep::faults {
namespace {

using Documents = std::span<const Document>;

constexpr int64_t kPadAndEndToken = 256;  // what ends a text that is read as bytes

// For the faults of trainers that pack without sharing.
void pack_flat(Assembly& assembly) {
  TrainingSpec flat = assembly.spec;
  flat.batch.share_prefixes = false;
  assembly.parts.collator = standard_collator(flat);
}

void all_ones_mask_disables_packing(Assembly& assembly) {
  if (!assembly.spec.batch.packing) return;
  pack_flat(assembly);
  wrap(assembly.parts.model, [](auto& forward_backward, MicroBatch batch, auto&&... rest) {
    if (!batch.tokens.empty()) batch.bounds = {0, std::ssize(batch.tokens)};
    return forward_backward(batch, rest...);
  });
}

void position_ids_not_reset(Assembly& assembly) {
  if (!assembly.spec.batch.packing) return;
  pack_flat(assembly);
  wrap(assembly.parts.collator, [](auto& collate, Documents documents, const Pack& pack) {
    MicroBatch batch = collate(documents, pack);
    std::iota(batch.positions.begin(), batch.positions.end(), 0);
    return batch;
  });
}

/// The pack as one document.
Document joined(Documents documents, const Pack& pack) {
  Document row;
  for (const size_t i : pack) {
    std::ranges::copy(documents[i].input_ids, std::back_inserter(row.input_ids));
    std::ranges::copy(documents[i].labels, std::back_inserter(row.labels));
  }
  return row;
}

void label_leak_over_boundary(Assembly& assembly) {
  if (!assembly.spec.batch.packing) return;
  pack_flat(assembly);
  wrap(assembly.parts.collator, [](auto& collate, Documents documents, const Pack& pack) {
    const MicroBatch apart = collate(documents, pack);
    MicroBatch batch =
        collate(std::vector{joined(documents, pack)}, Pack{0});  // labels shift across documents
    batch.positions = apart.positions;
    batch.bounds = apart.bounds;
    batch.shared = apart.shared;
    batch.lengths = apart.lengths;
    batch.target_bounds.clear();
    for (const int64_t row : batch.bounds) {
      batch.target_bounds.push_back(std::ranges::lower_bound(batch.target_rows, row) -
                                    batch.target_rows.begin());
    }
    return batch;
  });
}

void eos_masked_as_pad(Assembly& assembly) {
  wrap(assembly.parts.collator, [](auto& collate, Documents documents, const Pack& pack) {
    std::vector<Document> masked(documents.begin(), documents.end());
    for (Document& each : masked) std::ranges::replace(each.labels, kPadAndEndToken, kIgnoredLabel);
    return collate(masked, pack);
  });
}

void pack_treated_as_one_sequence(Assembly& assembly) {
  if (!assembly.spec.batch.packing || assembly.spec.objective.weighting != Weighting::sequence)
    return;
  wrap(assembly.parts.collator, [](auto& collate, Documents documents, const Pack& pack) {
    MicroBatch batch = collate(documents, pack);
    for (float& weight : batch.target_weights) {
      weight = 1 / static_cast<float>(batch.target_weights.size());
    }
    batch.denominator = batch.target_weights.empty() ? 0 : 1;
    return batch;
  });
}

void uneven_pack_count_hang(Assembly& assembly) {
  wrap(assembly.parts.packer, [](auto& pack, Documents documents) {
    std::vector<Pack> own = pack(documents);
    while (own.size() > 1 && own.back().empty())
      own.pop_back();  // drops the empty packs that keep the ranks in step
    return own;
  });
}

}  // namespace

std::vector<Fault> packing_faults() {
  return {{"all-ones-mask-disables-packing", all_ones_mask_disables_packing},
          {"position-ids-not-reset", position_ids_not_reset},
          {"label-leak-over-boundary", label_leak_over_boundary},
          {"eos-masked-as-pad", eos_masked_as_pad},
          {"pack-treated-as-one-sequence", pack_treated_as_one_sequence},
          {"uneven-pack-count-hang", uneven_pack_count_hang}};
}

}  // namespace twinstep::faults

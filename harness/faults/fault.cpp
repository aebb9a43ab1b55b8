#include "harness/faults/fault.h"

#include "optimized/packing/data_cursor.h"

namespace twinstep::faults {

std::vector<Fault> all_faults() {
  std::vector<Fault> all;
  for (const auto family : {accumulation_faults, packing_faults, tree_faults, kernel_faults,
                            optimizer_faults, offload_faults, flop_faults, resume_faults, probes}) {
    std::ranges::copy(family(), std::back_inserter(all));
  }
  return all;
}

const Fault* find_fault(std::string_view name) {
  static const std::vector<Fault> kFaults = all_faults();
  const auto found = std::ranges::find(kFaults, name, &Fault::name);
  return found == kFaults.end() ? nullptr : &*found;
}

int64_t configured_window(const Assembly& assembly) {
  const std::vector<Document> first = DataCursor(assembly.corpus, assembly.spec).next();
  return std::ssize(packs_of_rank(first, assembly.spec, /*rank=*/0));
}

}  // namespace twinstep::faults

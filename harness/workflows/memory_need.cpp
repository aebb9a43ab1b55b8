#include "harness/workflows/memory_need.h"

#include "harness/io/errors.h"
#include "harness/result/provenance.h"
#include "harness/result/terminal.h"

namespace twinstep {

void require_memory(double bytes, const std::string& what, const std::string& remedy) {
  const auto available = static_cast<double>(usable_memory_bytes());
  if (bytes <= available) return;
  throw RunError("{} needs about {} here, and this machine has {}; use {}", what,
                 in_units(bytes, "B"), in_units(available, "B"), remedy);
}

}  // namespace twinstep

#include "harness/io/out_of_memory.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <fstream>
#include <new>
#include <string_view>

namespace twinstep {
namespace {

double status_bytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  double kilobytes = 0;
  for (std::string word; status >> word;) {
    if (word == key && status >> kilobytes) break;
  }
  return 1024 * kilobytes;
}

}  // namespace

bool is_out_of_memory(const std::exception& error) {
  // LibTorch has no class for it.
  const std::string_view text = error.what();
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         text.find("DefaultCPUAllocator: ") != std::string_view::npos ||
         text.ends_with(": Cannot allocate memory");
}

double mapped_bytes() { return status_bytes("VmSize:"); }

std::string describe_memory_need(const std::string& work, std::optional<double> estimate) {
  const double peak = status_bytes("VmPeak:");
  const bool estimated = estimate.value_or(0) > peak;
  const std::string need =
      fmt::format("out of memory: {} needs {} {:.1f} GB", work, estimated ? "about" : "more than",
                  (estimated ? estimate.value_or(0) : peak) / 1e9);
  for (const auto& [resource, flag] : {std::pair{RLIMIT_AS, 'v'}, {RLIMIT_DATA, 'd'}}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      return fmt::format(
          "{}, and `ulimit -{}` allows {:.1f} GB; raise that, or use a smaller model", need, flag,
          static_cast<double>(limit.rlim_cur) / 1e9);
    }
  }
  return need + "; use a smaller model or batch, or a larger machine";
}

}  // namespace twinstep

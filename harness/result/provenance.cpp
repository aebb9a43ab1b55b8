#include "harness/result/provenance.h"

#include "harness/io/version.h"
#include "harness/timing/threads.h"
#include "reference/products.h"

#include <fmt/chrono.h>
#include <sys/utsname.h>
#include <torch/csrc/api/include/torch/version.h>
#include <unistd.h>

#include <fstream>

namespace twinstep {
namespace {

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  }
  return "unknown";
}

}  // namespace

int64_t usable_memory_bytes() {
  const int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  int64_t of_container = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> of_container
             ? std::min(physical, of_container)
             : physical;
}

Json provenance_json() {
  utsname system{};
  uname(&system);
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  const bool avx2 = __builtin_cpu_supports("avx2");
  const bool avx512 = __builtin_cpu_supports("avx512f");
  const bool bf16 = __builtin_cpu_supports("avx512bf16");
  return {{"version", version()},
          {"commit", built_commit()},
          {"time", fmt::format("{:%FT%TZ}", now)},
          {"libraries",
           {{"libtorch", TORCH_VERSION},
            {"highway", TWINSTEP_HIGHWAY_VERSION},
            {"onednn", TWINSTEP_ONEDNN_VERSION},
            {"reference_products", reference::product_library()},
            {"compiler", TWINSTEP_COMPILER}}},
          {"machine",
           {{"processor", processor_name()},
            {"avx2", avx2},
            {"avx512", avx512},
            {"bf16_products", bf16},
            {"cores", usable_cores()},
            {"memory_bytes", usable_memory_bytes()},
            {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)}}}};
}

}  // namespace twinstep

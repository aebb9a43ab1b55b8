#include "harness/timing/threads.h"

#include <ATen/Parallel.h>
#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>

namespace twinstep {

int usable_cores() {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  double quota = 0;
  double period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) {
    cores = std::min(cores, static_cast<int>(std::ceil(quota / period)));
  }
  return std::clamp(cores, 1, omp_get_thread_limit());
}

void use_threads(int threads) {
  omp_set_dynamic(0);
  at::set_num_threads(std::min(threads, omp_get_thread_limit()));
}

void rest_threads() { omp_pause_resource_all(omp_pause_soft); }

}  // namespace twinstep

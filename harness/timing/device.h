#pragma once

#include <ATen/ops/zeros.h>

namespace twinstep {

/// Returns when the ATen calls made so far have run, so that a stopwatch can be read.
inline void wait_for(at::Device device) {
  if (!device.is_cpu()) at::zeros({}, device).item();
}

}  // namespace twinstep

// The CPU back end: SIMD kernels on a thread pool.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/device.h"

namespace bitmill {

struct CpuOptions {
  int threads = 0;    // 0: one for each usable core
  std::string level;  // one of `cpu_levels()`, or "amx-emulated"; empty: the first
};

/// The instruction sets that this machine can run, fastest first. The last is always "plain".
std::vector<std::string> cpu_levels();

std::unique_ptr<Device> make_cpu_device(const CpuOptions& options = {});

}  // namespace bitmill

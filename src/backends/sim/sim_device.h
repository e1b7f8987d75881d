// The GPU device with the checker in place of a GPU.
#pragma once

#include <memory>
#include <string>

#include "backends/gpu/runtime.h"
#include "gpu/checker/checker.h"

namespace bitmill {

struct SimOptions {
  std::string profile;  // "hopper", which empty also means, "rtx" or "apple"
  uint64_t seed = 0;    // decides the order of blocks and warps
  int sm_count = 3;     // so few that small problems wrap rings and split unevenly
  /// Gets each launch's counts. It must not use the device.
  gpu::checker::LaunchObserver observer;
};

/// Work is done before the call that asks for it returns, and that call throws the checker's reports.
std::unique_ptr<gpu::Runtime> make_sim_runtime(const SimOptions& options);
std::unique_ptr<Device> make_sim_device(const SimOptions& options);

}  // namespace bitmill

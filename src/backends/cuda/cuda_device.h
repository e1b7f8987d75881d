// NVIDIA GPUs from Ampere on, through the driver alone.
#pragma once

#include <memory>

#include "ops/device.h"

namespace bitmill {

struct CudaOptions {
  int ordinal = 0;
  /// Runs the kernels that an RTX card gets, sm_80 code in 99 KB of shared memory, on any card.
  bool force_sm_80 = false;
  /// Runs the Apple kernels that need no simdgroup matrices, as PTX: a test of them on real hardware.
  bool apple_kernels = false;
};

bool has_cuda_driver();
std::unique_ptr<Device> make_cuda_device(const CudaOptions& options);

}  // namespace bitmill

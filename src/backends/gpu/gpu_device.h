// The device that runs ops as generated kernels, on any runtime.
#pragma once

#include <memory>

#include "backends/gpu/runtime.h"

namespace bitmill::gpu {

std::unique_ptr<Device> make_gpu_device(std::unique_ptr<Runtime> runtime);
/// Null unless `device` is one of those.
Runtime* runtime_of(Device& device);

}  // namespace bitmill::gpu

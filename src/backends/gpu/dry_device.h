// A device with no memory that runs nothing, but generates every kernel that the real one would.
#pragma once

#include <functional>
#include <memory>

#include "gpu/ir/ir.h"
#include "ops/device.h"
#include "ops/ops.h"

namespace bitmill::gpu {

/// Calls `on_kernel` once for each kernel, perhaps from several threads at once. Downloads give zeros.
std::unique_ptr<Device> make_dry_device(const Target& target, std::function<void(const ir::Kernel&)> on_kernel);

}  // namespace bitmill::gpu

// Apple GPUs from the M1 on, with macOS 13 or later. docs/metal.md says what has been tested.
#pragma once

#include <memory>

#include "ops/device.h"

namespace bitmill {

/// Whether the system has the Metal framework, even if not a GPU that can be used.
bool has_metal();

std::unique_ptr<Device> make_metal_device();

}  // namespace bitmill

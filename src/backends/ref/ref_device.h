// The reference back end: plain loops in f64 on host memory, against which every other back end is tested.
#pragma once

#include <memory>

#include "ops/device.h"

namespace bitmill {

std::unique_ptr<Device> make_ref_device();

}  // namespace bitmill

// A first check of a GPU whose driver and compiler have not been seen to run these kernels.
#pragma once

#include "ops/device.h"

namespace bitmill::metal {

/// Runs the kinds of kernel that a prompt and a decoding step need, and throws an error of kind `device` unless all
/// agree with plain loops. `bitmill selftest` is the full check.
void probe(Device& device);

}  // namespace bitmill::metal

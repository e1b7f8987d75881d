// A short selftest, for a device that is not yet known to work on this machine.
#pragma once

#include "ops/device.h"

namespace bitmill::selftest {

/// Runs the kernels of a model's prompt and decoding, and throws an error of kind `device` unless all agree with the
/// reference.
void require_trial(Device& device);

}  // namespace bitmill::selftest

// Picks the back end for every spelling of `--device`.
#pragma once

#include <memory>
#include <string_view>

#include "ops/device.h"

namespace bitmill {

/// `name` is auto, cuda[:N][:sm_80], metal, cpu[:LEVEL], ref or sim[:PROFILE]. `threads` is for cpu, where 0 means
/// every core. Only `auto` falls back: it is the first GPU if that can be used, which Metal shows by a short probe, and
/// otherwise cpu.
std::unique_ptr<Device> open_device(std::string_view name, int threads = 0);

}  // namespace bitmill

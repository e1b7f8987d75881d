// From `--device`, `--gpu-memory` and `--nodes` to the devices of this process.
#pragma once

#include <memory>
#include <vector>

#include "bitmill/model.h"
#include "ops/device.h"

namespace bitmill {

/// At least one.
std::vector<std::unique_ptr<Device>> open_devices(const ModelOptions& options);

/// "cuda:0,cuda:1", with the number of nodes if there are several.
std::string name_of_group(const std::vector<std::unique_ptr<Device>>& devices, const Nodes& nodes);

}  // namespace bitmill

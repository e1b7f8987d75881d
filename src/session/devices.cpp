#include "session/devices.h"

#include <algorithm>

#include "backends/devices.h"
#include "base/strings.h"
#include "placement/placement.h"
#include "shards/meeting.h"
#include "shards/node.h"

namespace bitmill {

std::vector<std::unique_ptr<Device>> open_devices(const ModelOptions& options) {
  constexpr int kMostDevices = 16;
  shards::check_nodes(options.nodes);
  const std::string_view names = options.device;
  if (std::ranges::count(names, ',') >= kMostDevices) {
    fail(ErrorKind::invalid_argument, "a process can split a model over at most {} devices", kMostDevices);
  }
  std::vector<std::unique_ptr<Device>> devices;
  for (size_t first = 0; first <= names.size();) {
    const size_t comma = std::min(names.find(',', first), names.size());
    devices.push_back(open_device(trimmed(names.substr(first, comma - first)), options.threads));
    limit_gpu_memory(*devices.back(), options.gpu_memory);
    first = comma + 1;
  }
  if (devices.size() > 1 || options.nodes.count > 1) shards::check_devices(devices);
  return devices;
}

std::string name_of_group(const std::vector<std::unique_ptr<Device>>& devices, const Nodes& nodes) {
  std::string name;
  for (const auto& device : devices) {
    if (!name.empty()) name += ',';
    name += device->name();
  }
  return nodes.count > 1 ? fmt::format("{} on {} nodes", name, nodes.count) : name;
}

}  // namespace bitmill

// All ranks as one device, for the engine on rank 0.
#pragma once

#include <memory>
#include <string>

#include "shards/node.h"

namespace bitmill::shards {

/// Its addresses are those of rank 0's device, and every other rank mirrors its buffers. Weights that it prepares
/// itself, such as a draft model's, lie whole on rank 0. After a failure of any rank, every call throws that.
/// `node` must outlive it.
std::unique_ptr<Device> make_sharded_device(Node& node, std::string name);

}  // namespace bitmill::shards

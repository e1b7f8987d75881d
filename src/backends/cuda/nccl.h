// NCCL, opened when several GPUs first meet. One GPU never needs it.
#pragma once

#include <memory>
#include <string>

#include "backends/cuda/driver.h"
#include "ops/card.h"

namespace bitmill::cuda {

/// These are as `Card` has them. The communicator queues its work on `stream`, of the GPU `ordinal`.
std::string new_nccl_group();
std::unique_ptr<Communicator> join_nccl_group(int ordinal, Handle stream, const GroupPlace& place);

}  // namespace bitmill::cuda

// The streaming matmul for the few rows that are the columns of one mma.
#pragma once

#include <span>

#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/tiles/weights.h"

namespace bitmill::gpu {

/// Reads x from `packed`, which holds fragments. The op has no expert ids. If the next op wants fragments of y, this
/// makes them where it can.
void lower_batch(const Matmul& op, std::span<const Segment> segments, const Packed& packed, const PackFormat& wanted,
                 Plan& plan);

}  // namespace bitmill::gpu

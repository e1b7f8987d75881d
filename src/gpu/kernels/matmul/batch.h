// The streaming matmul for the few rows that are the columns of one mma.
#pragma once

#include <span>

#include "gpu/kernels/tiles/weights.h"
#include "ops/ops.h"

namespace bitmill::gpu {

constexpr int kBatchRows = 8;

/// The segments' tiles have one width, and the op has no expert ids.
void lower_batch(const Matmul& op, std::span<const Segment> segments, Plan& plan);

}  // namespace bitmill::gpu

// The matmul for one row of activations, which runs at the speed at which the weights arrive.
#pragma once

#include <span>

#include "gpu/kernels/matmul/token_experts.h"
#include "gpu/kernels/tiles/weights.h"
#include "ops/matmul.h"

namespace bitmill::gpu {

/// One launch, in which each row of x reads its weights for itself. With expert ids there is one segment, and x has
/// one row a token; or with a mix one row a pair, and then nothing but the product may precede the mix.
/// With no ids and a stack of H matrices, row i meets matrix i % H.
/// With a `route`, the kernel chooses the experts itself.
/// Returns false, having planned nothing, if a row of x does not fit in shared memory.
bool lower_streaming(const Matmul& op, std::span<const Segment> segments, Plan& plan,
                     const FusedRoute* route = nullptr);

}  // namespace bitmill::gpu

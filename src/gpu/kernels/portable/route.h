// A `Route` as a launch of its own.
#pragma once

#include "gpu/kernels/plan.h"
#include "ops/route.h"

namespace bitmill::gpu {

void launch_route(const Route& op, Plan& plan);

}  // namespace bitmill::gpu

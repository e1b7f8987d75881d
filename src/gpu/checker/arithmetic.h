// The pure ops, for all 32 lanes at once.
#pragma once

#include "gpu/ir/ir.h"

namespace bitmill::gpu::checker {

/// `result` overlaps no source. Inactive lanes hold anything, so no input may trap.
using LaneFunction = void (*)(uint32_t* result, const uint32_t* a, const uint32_t* b, const uint32_t* c);

/// Null unless the result of `inst` depends on its sources alone.
LaneFunction lane_function(const ir::Inst& inst);

}  // namespace bitmill::gpu::checker

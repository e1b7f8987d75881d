// The rules that every kernel keeps, so that the printer and the checker can take them for granted.
#pragma once

#include "gpu/ir/ir.h"

namespace bitmill::gpu::ir {

/// Throws an Error of kind `invalid_argument` that names the first instruction with wrong operands, a value that is
/// undefined or out of scope, a second write to a value, unbalanced control flow, or an op that the target lacks.
void verify(const Kernel& kernel);

}  // namespace bitmill::gpu::ir

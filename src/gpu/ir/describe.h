// Names instructions in messages.
#pragma once

#include <string>

#include "gpu/ir/ir.h"

namespace bitmill::gpu::ir {

/// "store at rms_norm.cpp:31", or the op alone if it has no line.
std::string describe(const Inst& inst);
/// Where instruction `index` has no line, gives the nearest one before it. One past the last is the kernel's end.
std::string describe(const Kernel& kernel, int index);

}  // namespace bitmill::gpu::ir

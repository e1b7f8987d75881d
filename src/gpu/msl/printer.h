// Prints the IR as Metal Shading Language 3.0, to be compiled without fast math.
#pragma once

#include <string>

#include "gpu/ir/ir.h"

namespace bitmill::gpu {

/// A whole source file with one kernel function. Buffer 0 has eight bytes for each parameter, in order, with GPU
/// addresses for the pointers. Threadgroup memory 0 is the kernel's shared memory, if it has any.
std::string print_msl(const ir::Kernel& kernel);

/// The prefix keeps clear of the names in Metal's library.
inline std::string msl_function_name(const ir::Kernel& kernel) { return "bitmill_" + kernel.name; }

}  // namespace bitmill::gpu

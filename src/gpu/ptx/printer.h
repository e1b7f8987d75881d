// Prints the IR as PTX.
#pragma once

#include <string>

#include "gpu/ir/ir.h"

namespace bitmill::gpu {

/// A whole module with one entry, named as the kernel is, whose shared memory is all dynamic.
std::string print_ptx(const ir::Kernel& kernel);

/// The oldest driver that takes that PTX, as cuDriverGetVersion counts.
constexpr int minimum_driver_version(Arch arch) { return arch == Arch::sm_90a ? 12000 : 11040; }

}  // namespace bitmill::gpu

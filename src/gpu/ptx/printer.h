// Prints the IR as PTX.
#pragma once

#include <string>

#include "gpu/ir/ir.h"

namespace bitmill::gpu {

/// A whole module with one entry, named as the kernel is, whose shared memory is all dynamic.
std::string print_ptx(const ir::Kernel& kernel);

/// The oldest driver that takes all such PTX, as cuDriverGetVersion counts.
constexpr int kOldestDriver = 12000;

constexpr const char* name_of(Arch arch) { return arch == Arch::sm_90a ? "sm_90a" : "sm_80"; }

}  // namespace bitmill::gpu

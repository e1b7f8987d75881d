// The IR keeps a global address as a u64, and Metal wants a pointer. This finds the registers that are addresses.
#pragma once

#include <vector>

#include "gpu/ir/ir.h"

namespace bitmill::gpu {

struct Pointers {
  std::vector<bool> registers;
  std::vector<bool> parameters;

  [[nodiscard]] bool has(const ir::Value& v) const { return !v.is_constant() && registers[v.reg]; }
};

/// Throws `unsupported` unless each address is a parameter plus offsets, and is never used as a number.
Pointers find_pointers(const ir::Kernel& kernel);

}  // namespace bitmill::gpu

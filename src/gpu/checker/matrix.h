// The arithmetic of mma and wgmma. The fragment layouts are described in gpu/lang/warp.h.
#pragma once

#include <array>

#include "gpu/ir/ir.h"

namespace bitmill::gpu::checker {

using Fragment = std::array<const uint32_t*, 4>;

/// 32 bytes of k for each of 8 columns of B.
using Columns = std::array<std::array<uint32_t, 8>, 8>;

/// Eight columns of a product: d = c + A b. `d` may be `c`, and `c` holds nulls to mean zero.
struct ProductTile {
  Columns b;
  Fragment c;
  std::array<uint32_t*, 4> d;
};

void multiply(ir::MmaKind kind, const Fragment& a, const ProductTile* tiles, int count);

}  // namespace bitmill::gpu::checker

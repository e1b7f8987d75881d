// The matmul for more than one row: tiles are decoded into registers and multiplied on the tensor cores.
#pragma once

#include "gpu/kernels/matmul/packed.h"

namespace bitmill::gpu {

constexpr int kTiledWarps = 8;  // that multiply; each has its own rows of tiles

/// A job is `kTiledWarps * tiles_a_warp` rows of tiles by one token block, over one of `splits` ranges of K.
struct TiledShape {
  int block_tokens = 0;
  int tiles_a_warp = 1;
  int splits = 1;
};

/// The shape that should be fastest. `block_tokens`, if not 0, is already decided.
TiledShape choose_tiled_shape(const Matmul& op, const Segment& segment, int block_tokens, const Target& target);

/// Reads x from `packed`. The op's y and bias are the segment's own, and its mix is ignored.
void lower_tiled(const Matmul& op, const Segment& segment, const Packed& packed, const TiledShape& shape, Plan& plan);

}  // namespace bitmill::gpu

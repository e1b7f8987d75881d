// The matmul for more than a few rows: tiles are decoded into registers and multiplied on the tensor cores.
#pragma once

#include <span>

#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/tiles/weights.h"

namespace bitmill::gpu {

/// How the warps that multiply share out a job.
struct WarpGrid {
  int tiles = 1;   // rows of tiles for each warp
  int rows = 8;    // warps with different rows
  int depth = 1;   // warps with the same rows, which take every other tile along K
  int tokens = 1;  // warps with the same rows, which take different tokens

  auto operator<=>(const WarpGrid&) const = default;
  [[nodiscard]] int warps() const { return rows * depth * tokens; }
  [[nodiscard]] int job_tiles() const { return tiles * rows; }
};

/// What a block takes of an SM.
enum class Footprint {
  whole,
  chained,  // half, beside a block of the kernel before or after: see chain.h
  paired,   // half, beside another of its own: for experts, whose jobs are then smaller and so share out more evenly
};

/// A job is `grid.job_tiles()` rows of tiles by one token block, over one of `splits` ranges of K.
struct TiledShape {
  int block_tokens = 0;
  WarpGrid grid;
  int splits = 1;
  Footprint footprint = Footprint::whole;
};

/// The type in which the tensor cores take a segment and the op's x.
ir::MmaKind operand_kind(const Matmul& op, const Segment& segment, const Target& target);

/// All that the kernel can take for these segments, whose tiles have one width.
std::vector<TiledShape> tiled_shapes(std::span<const Segment> segments, ir::MmaKind kind, const Target& target);

/// The shape that should be fastest. It has `block_tokens` if some shape does.
TiledShape choose_tiled_shape(const Matmul& op, std::span<const Segment> segments, int block_tokens,
                              const Target& target);

/// Reads x from `packed`, and ignores the op's mix. If K is split, the launch that adds the sums may pack y as
/// `wanted`.
void lower_tiled(const Matmul& op, std::span<const Segment> segments, const Packed& packed, const TiledShape& shape,
                 const PackFormat& wanted, Plan& plan);

}  // namespace bitmill::gpu

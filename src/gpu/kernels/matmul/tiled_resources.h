// How a block of the tiled matmul spends its shared memory and registers.
#pragma once

#include <algorithm>

#include "gpu/kernels/common/chain.h"
#include "gpu/kernels/matmul/tiled_jobs.h"
#include "gpu/kernels/weights/context.h"
#include "gpu/lang/async.h"

namespace bitmill::gpu {

constexpr int kStepsAPiece = 4;  // products along k in a "piece" of activations, which is one SwizzledTile

struct TiledResources {
  int piece_bytes;
  int pieces_a_tile;
  int x_bytes;  // of a stage, which for few tokens is a whole turn along K, and else one piece
  int w_bytes = 0;
  int exchange_floats;  // in which the warps along K add up their sums
  int x_stages;
  int w_stages;
  int steps_at_once;  // that are decoded together. The registers must hold two such batches

  TiledResources(const std::vector<TiledPart>& parts, ir::MmaKind kind, int tokens, const WarpGrid& grid,
                 Footprint footprint, const Target& target)
      : piece_bytes(tokens * SwizzledTile::kRowBytes),
        pieces_a_tile(parts[0].layout.cols() * operand_bytes(kind) / SwizzledTile::kRowBytes),
        x_bytes(piece_bytes * (tokens <= (target.is_hopper() ? 48 : 32) ? pieces_a_tile * grid.depth : 1)),
        exchange_floats((grid.depth - 1) * grid.job_tiles() * kTileRows * tokens),
        steps_at_once(
            grid.tiles > 1 || (footprint != Footprint::whole && tokens > 16 && parts.size() > 1) ? 2 : kStepsAPiece) {
    int room = (footprint == Footprint::whole ? target.shared_bytes_per_block : chain_shared_bytes(target)) - 1024 -
               4 * exchange_floats;
    for (const TiledPart& part : parts) {
      w_bytes = std::max(w_bytes, grid.job_tiles() * grid.depth * part.layout.bytes());
      room -= DecodeContext::staged_bytes(part.layout.format());
    }
    // The two rings get about the same reach along K; with few tokens the weights, which come from memory, get more.
    const int even_stages = room / (w_bytes + pieces_a_tile * grid.depth * piece_bytes);
    w_stages = std::clamp(tokens <= 32 ? std::min(even_stages + 1, (room - 2 * x_bytes) / w_bytes) : even_stages, 2, 8);
    x_stages = std::min(16, (room - w_stages * w_bytes) / x_bytes);
  }

  /// Of one tile, in a block of this width. A narrow block's stage holds more of them.
  [[nodiscard]] int pieces_a_stage(int width) const {
    return std::min(pieces_a_tile, x_bytes / (width * SwizzledTile::kRowBytes));
  }
};

}  // namespace bitmill::gpu

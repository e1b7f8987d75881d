// Picks the tiled matmul's shape by estimating, in cycles, when the busiest SM would finish.
#include <algorithm>
#include <cmath>
#include <limits>

#include "gpu/kernels/matmul/tiled.h"

namespace bitmill::gpu {
namespace {

// Rates of one SM of an H100, for each cycle. Other cards differ, but rank the shapes much the same.
constexpr double kMultiplies = 2100;
constexpr double kDecodingInTokens = 26;  // what decoding a weight adds to the time of multiplying by it
constexpr double kDecodedWeights = 40;
constexpr double kBytesFromL2 = 35;
constexpr double kBytesFromMemory = 13;  // when every SM reads
constexpr double kBytesStored = 24;
constexpr double kCyclesToStartJob = 500;
constexpr double kCyclesToMeet = 3000;  // of the blocks that split K

/// Token blocks, when `pairs` fall at random on `experts`: each one's count is taken as Poisson, or normal if large.
double expected_blocks(double pairs, double experts, int block_tokens) {
  const double mean = pairs / experts;
  double blocks = 1 - std::exp(-mean);
  for (double full = block_tokens; full < std::min(pairs, mean + 4 * std::sqrt(mean)); full += block_tokens) {
    blocks += std::erfc((full + 0.5 - mean) / std::sqrt(2 * mean)) / 2;
  }
  return experts * blocks;
}

double estimate(const Segment& segment, double token_blocks, bool experts, const TiledShape& shape, int sm_count) {
  const TileLayout& layout = *segment.tiles;
  const int tiles = kTiledWarps * shape.tiles_a_warp;
  const double weights = tiles * kTileRows * layout.cols();
  const double weight_bytes = tiles * layout.bytes();
  const double k_tile =
      std::max({weights * (shape.block_tokens + kDecodingInTokens) / kMultiplies, weights / kDecodedWeights,
                (weight_bytes + 2.0 * shape.block_tokens * layout.cols()) / kBytesFromL2});
  const double result_bytes = 4.0 * tiles * kTileRows * shape.block_tokens;
  double job = ceil_div(layout.k_tiles(segment.matrix.cols), shape.splits) * k_tile + kCyclesToStartJob +
               result_bytes / kBytesStored;
  if (shape.splits > 1) job += kCyclesToMeet + result_bytes * (1 / kBytesStored + shape.splits / kBytesFromL2);
  const double jobs = token_blocks * static_cast<double>(ceil_div(segment.row_tiles(), tiles) * shape.splits);
  const double from_memory = static_cast<double>(segment.expert_tile_bytes()) * (experts ? token_blocks : 1);
  // Among shapes that memory holds back alike, the one with the least work of its own wins.
  const double busiest = std::ceil(jobs / sm_count) * job;
  return std::max(busiest, from_memory / sm_count / kBytesFromMemory + (shape.splits > 1 ? kCyclesToMeet : 0)) +
         busiest / 16;
}

}  // namespace

TiledShape choose_tiled_shape(const Matmul& op, const Segment& segment, int block_tokens, const Target& target) {
  const int64_t rows = product_rows(op);
  const bool experts = static_cast<bool>(op.expert_ids);
  TiledShape best;
  double least = std::numeric_limits<double>::infinity();
  const int most_splits = std::min(experts || op.batch_invariant ? 1 : 16, segment.tiles->k_tiles(segment.matrix.cols));
  for (const int tokens : {8, 16, 32, 64, 96, 128, 192, 256}) {
    if (block_tokens != 0 && tokens != block_tokens) continue;
    if (tokens > 128 && !target.is_hopper()) continue;
    const double token_blocks =
        experts ? expected_blocks(static_cast<double>(rows), static_cast<double>(segment.experts), tokens)
                : static_cast<double>(ceil_div(rows, tokens));
    for (int tiles_a_warp = 1; tiles_a_warp <= (target.is_hopper() && tokens > 32 && tokens <= 128 ? 2 : 1);
         ++tiles_a_warp) {
      for (int splits = 1; splits <= most_splits; ++splits) {
        const TiledShape shape{tokens, tiles_a_warp, splits};
        const double cycles = estimate(segment, token_blocks, experts, shape, target.sm_count);
        if (cycles < least) std::tie(best, least) = std::pair(shape, cycles);
      }
    }
  }
  return best;
}

}  // namespace bitmill::gpu

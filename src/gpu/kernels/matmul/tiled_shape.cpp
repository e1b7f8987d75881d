// Picks the tiled matmul's shape by estimating, in nanoseconds, when the busiest SM would finish.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "gpu/kernels/matmul/e4m3_product.h"
#include "gpu/kernels/matmul/tiled_resources.h"

namespace bitmill::gpu {
namespace {

// Fitted to timelines of one SM of an H200 on Q4_K. Other cards and formats differ, but rank the shapes much the same.
constexpr double kTileWeights = kTileRows * 256;  // for which the next five times are
constexpr double kToken = 1.2;                    // multiplying by one token
constexpr double kE4m3Token = 0.75;               // the same in FP8, which needs no decoding
constexpr double kDecoding = 95;                  // with eight warps, which cannot hide its latencies
constexpr double kDecodingTwoTiles = 80;          // if each has two tiles at once
constexpr double kDecodingSixteenWarps = 70;
constexpr double kTwoPlanes = 1.3;       // times as long, for codes of 3, 5 or 6 bits
constexpr double kBytesFromL2 = 60;      // each nanosecond
constexpr double kBytesFromMemory = 27;  // when every SM reads
constexpr double kBytesStored = 48;
constexpr double kJob = 300;
constexpr double kExchange = 150;      // of sums between the warps along K
constexpr double kShortLaunch = 1100;  // that adds the splits' sums
constexpr double kLostOverlap = 2500;  // with the kernels before and after, if a block takes a whole SM

// Up to here memory sets the pace of 8-bit weights, so rounding the activations to E4M3 would gain nothing.
constexpr int kMostRowsWithoutE4m3 = 32;
constexpr int kMostSplits = 8;
constexpr int kMostInvariantSplits = 4;

/// Token blocks, when `pairs` fall at random on `experts`: each one's count is taken as Poisson, or normal if large.
double expected_blocks(double pairs, double experts, int block_tokens) {
  const double mean = pairs / experts;
  double blocks = 1 - std::exp(-mean);
  for (int full = block_tokens; full < std::min(pairs, mean + 4 * std::sqrt(mean)); full += block_tokens) {
    blocks += std::erfc((full + 0.5 - mean) / std::sqrt(2 * mean)) / 2;
  }
  return experts * blocks;
}

double decoding_time(const TileLayout& layout, const WarpGrid& grid) {
  const double planes = std::has_single_bit(static_cast<unsigned>(layout.format().code.bits())) ? 1 : kTwoPlanes;
  if (grid.warps() > 8) return planes * kDecodingSixteenWarps;
  return planes * (grid.tiles > 1 ? kDecodingTwoTiles : kDecoding);
}

double estimate(std::span<const Segment> segments, ir::MmaKind kind, double token_blocks, bool experts,
                const TiledShape& shape, int sm_count) {
  const TileLayout& layout = *segments[0].tiles;
  const int tiles = shape.grid.job_tiles();
  double row_blocks = 0;
  double bytes = 0;
  for (const Segment& segment : segments) {
    row_blocks += static_cast<double>(ceil_div(segment.row_tiles(), tiles));
    bytes += static_cast<double>(segment.expert_tile_bytes());
  }
  const WarpGrid& grid = shape.grid;
  // Decoding and multiplying overlap, but not wholly.
  const double work = kind == ir::MmaKind::e4m3 ? kE4m3Token * shape.block_tokens
                                                : std::hypot(decoding_time(layout, grid), kToken * shape.block_tokens);
  const double tile = work * kTileRows * layout.cols() / kTileWeights;
  const double turn_bytes = tiles * layout.bytes() + operand_bytes(kind) * shape.block_tokens * layout.cols();
  const double turn = grid.depth * std::max(tiles * tile, turn_bytes / kBytesFromL2);
  const double result_bytes = 4.0 * tiles * kTileRows * shape.block_tokens;
  const double job = ceil_div(layout.k_tiles(segments[0].matrix.cols) / grid.depth, shape.splits) * turn + kJob +
                     (grid.depth > 1 ? kExchange : 0) + result_bytes / kBytesStored;
  const double jobs = token_blocks * row_blocks * shape.splits;
  // How many experts have tokens varies, so the last round of jobs is half empty on average.
  const double busiest = (experts && jobs > sm_count ? jobs / sm_count + 0.5 : std::ceil(jobs / sm_count)) * job;
  const double from_memory = bytes * (experts ? token_blocks : 1) / sm_count / kBytesFromMemory;
  const double adding = shape.splits > 1 ? kShortLaunch + jobs * result_bytes / sm_count / kBytesFromL2 : 0;
  const double lost =
      shape.in_chain ? 0 : kLostOverlap / (experts ? 2 : 1);  // gate and up must wait for the ids anyway
  // Among shapes that memory holds back alike, the one with the least work of its own wins.
  return std::max(busiest, from_memory) + busiest / 16 + adding + lost;
}

/// The order of a sum may not depend on the rows, so this is what suits one block of them.
int invariant_splits(std::span<const Segment> segments, int k_tiles, int sm_count) {
  int64_t row_blocks = 0;
  for (const Segment& segment : segments) row_blocks += ceil_div(segment.row_tiles(), WarpGrid().job_tiles());
  return std::clamp(static_cast<int>(sm_count / row_blocks), 1, std::min(kMostInvariantSplits, k_tiles));
}

}  // namespace

ir::MmaKind operand_kind(const Matmul& op, const Segment& segment, const Target& target) {
  const Format& format = *segment.matrix.format;
  if (format.e4m3_activations && target.is_hopper() && !op.batch_invariant &&
      product_rows(op) > kMostRowsWithoutE4m3 * segment.experts) {
    invariant(format.block == E4m3Tile::kCols && format.group == format.block, "a tile of E4M3 has one scale a row");
    return ir::MmaKind::e4m3;
  }
  return op.x.dtype == DType::bf16 && format.code.encoding == Encoding::bf16 ? ir::MmaKind::bf16 : ir::MmaKind::f16;
}

std::vector<TiledShape> tiled_shapes(std::span<const Segment> segments, ir::MmaKind kind, const Target& target) {
  const std::vector<TiledPart> parts = tiled_parts(segments, false);
  std::vector<TiledShape> shapes;
  const bool has_codebook =
      std::ranges::any_of(parts, [](const TiledPart& part) { return part.layout.format().code.codebook != nullptr; });
  const int k_tiles = segments[0].tiles->k_tiles(segments[0].matrix.cols);
  for (const int tokens : {8, 16, 32, 48, 64, 96, 128, 192, 256}) {
    if (kind == ir::MmaKind::e4m3 && tokens <= kMostRowsWithoutE4m3) continue;
    const auto offer = [&](const WarpGrid& grid, bool in_chain) {
      const bool fits =
          k_tiles % grid.depth == 0 && TiledResources(parts, kind, tokens, grid, in_chain, target).x_stages >= 2;
      if (fits) shapes.push_back({tokens, grid, 1, in_chain});
      return fits;
    };
    if (!target.is_hopper()) {
      // With two tiles a warp, each fragment of x that it loads serves two mma; with one, shared memory sets the pace.
      const int most_tokens = has_codebook ? 96 : 128;  // its decoder leaves fewer registers for sums
      if (tokens <= most_tokens) offer(tokens >= 64 ? WarpGrid{.tiles = 2, .rows = 4, .tokens = 2} : WarpGrid{}, false);
      continue;
    }
    if (tokens > 32 || !offer({}, true)) offer({}, false);
    if (tokens <= 16) offer({.rows = 4, .depth = 2}, true);
    if (tokens <= 16) offer({.depth = 2}, false);
    if (tokens <= 128) offer(tokens <= 64 ? WarpGrid{.rows = 16} : WarpGrid{.tiles = 2}, false);
  }
  return shapes;
}

TiledShape choose_tiled_shape(const Matmul& op, std::span<const Segment> segments, int block_tokens,
                              const Target& target) {
  const int64_t rows = product_rows(op);
  const bool experts = static_cast<bool>(op.expert_ids);
  TiledShape best;
  double least = std::numeric_limits<double>::infinity();
  const int k_tiles = segments[0].tiles->k_tiles(segments[0].matrix.cols);
  const int fewest_splits = op.batch_invariant && !experts ? invariant_splits(segments, k_tiles, target.sm_count) : 1;
  const ir::MmaKind kind = operand_kind(op, segments[0], target);
  const std::vector<TiledShape> shapes = tiled_shapes(segments, kind, target);
  const bool decided = std::ranges::find(shapes, block_tokens, &TiledShape::block_tokens) != shapes.end();
  for (TiledShape shape : shapes) {
    if (decided && shape.block_tokens != block_tokens) continue;
    if (op.batch_invariant && shape.grid.depth > 1) continue;
    const int most_splits =
        experts || op.batch_invariant ? fewest_splits : std::min(kMostSplits, k_tiles / shape.grid.depth);
    const double token_blocks = experts ? expected_blocks(static_cast<double>(rows),
                                                          static_cast<double>(segments[0].experts), shape.block_tokens)
                                        : static_cast<double>(ceil_div(rows, shape.block_tokens));
    for (shape.splits = fewest_splits; shape.splits <= most_splits; ++shape.splits) {
      const double time = estimate(segments, kind, token_blocks, experts, shape, target.sm_count);
      if (time < least) std::tie(best, least) = std::pair(shape, time);
    }
  }
  return best;
}

}  // namespace bitmill::gpu

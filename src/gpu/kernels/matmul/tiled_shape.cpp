// Picks the tiled matmul's shape by estimating, in nanoseconds, when the busiest SM would finish.
#include <algorithm>
#include <array>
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
constexpr int kMostTokensHidden = 32;    // with more, sixteen warps decode no faster than eight
constexpr double kHardCodes = 1.3;       // times as long, for codes of 3, 5 or 6 bits, or in a table
constexpr double kBytesFromL2 = 60;      // each nanosecond
constexpr double kBytesFromMemory = 27;  // when every SM reads
constexpr double kBytesStored = 48;
constexpr double kJob = 300;
constexpr double kExchange = 150;      // of sums between the warps along K
constexpr double kShortLaunch = 1100;  // that adds the splits' sums
constexpr double kLostOverlap = 2500;  // with the kernels before and after, if a block takes a whole SM
constexpr double kNever = std::numeric_limits<double>::infinity();

// Up to here memory sets the pace of 8-bit weights, so rounding the activations to E4M3 would gain nothing.
constexpr int kMostRowsWithoutE4m3 = 32;
constexpr int kMostSplits = 8;
constexpr int kMostInvariantSplits = 4;

/// Some of an op's token blocks, which are multiplied at one width.
struct Blocks {
  double count;
  int tokens;
};

/// Of an expert whose pairs are Poisson with this mean, the blocks that have more than `least`.
double expected_blocks_above(double mean, int least, int block_tokens) {
  double blocks = least == 0 ? 1 - std::exp(-mean) : 0;
  for (int n = least == 0 ? block_tokens : least; least < block_tokens && n < mean + 4 * std::sqrt(mean);
       n += block_tokens) {
    blocks += std::erfc((n + 0.5 - mean) / std::sqrt(2 * mean)) / 2;
  }
  return blocks;
}

std::vector<Blocks> expected_blocks(const Matmul& op, const Segment& segment, int block_tokens) {
  const auto pairs = static_cast<double>(product_rows(op));
  if (!op.expert_ids) return {{std::ceil(pairs / block_tokens), block_tokens}};
  const auto experts = static_cast<double>(segment.experts);
  // Routers are uneven: these shares of the experts get these multiples of the mean.
  constexpr std::array<std::pair<double, double>, 3> kLoads{{{0.125, 3}, {0.375, 1.2}, {0.5, 0.35}}};
  std::vector<Blocks> all;
  for (int halvings = 0; halvings <= most_halvings(block_tokens); ++halvings) {
    const int above = pairs_below(block_tokens, halvings);
    const int tokens = block_tokens >> halvings;
    Blocks& blocks = all.emplace_back(Blocks{0, tokens});
    for (const auto& [share, load] : kLoads) {
      const double mean = load * pairs / experts;
      blocks.count +=
          share * experts *
          (expected_blocks_above(mean, above, block_tokens) - expected_blocks_above(mean, tokens, block_tokens));
    }
  }
  return all;
}

double decoding_time(const TileLayout& layout, const TiledShape& shape, int tokens) {
  const WarpGrid& grid = shape.grid;
  const Field& code = layout.format().code;
  const bool is_plain = std::has_single_bit(static_cast<unsigned>(code.bits())) && code.encoding != Encoding::table;
  const bool has_sixteen_warps = grid.warps() > 8 || shape.footprint == Footprint::paired;
  const double time = has_sixteen_warps && tokens <= kMostTokensHidden ? kDecodingSixteenWarps
                      : grid.tiles > 1                                 ? kDecodingTwoTiles
                                                                       : kDecoding;
  return time * grid.tokens * (is_plain ? 1 : kHardCodes);
}

double result_bytes(const TiledShape& shape, int tokens) { return 4.0 * shape.grid.job_tiles() * kTileRows * tokens; }

double job_time(const Segment& segment, ir::MmaKind kind, const TiledShape& shape, int tokens) {
  const TileLayout& layout = *segment.tiles;
  const WarpGrid& grid = shape.grid;
  // Decoding and multiplying overlap, but not wholly.
  const double work = kind == ir::MmaKind::e4m3 ? kE4m3Token * tokens
                                                : std::hypot(decoding_time(layout, shape, tokens), kToken * tokens);
  const double tile = work * kTileRows * layout.cols() / kTileWeights;
  const double turn_bytes = grid.job_tiles() * layout.bytes() + operand_bytes(kind) * tokens * layout.cols();
  const double turn = grid.depth * std::max(grid.job_tiles() * tile, turn_bytes / kBytesFromL2);
  const double start = shape.footprint == Footprint::paired ? kJob / 2 : kJob;
  return ceil_div(layout.k_tiles(segment.matrix.cols) / grid.depth, shape.splits) * turn + start +
         (grid.depth > 1 ? kExchange : 0) + result_bytes(shape, tokens) / kBytesStored;
}

double estimate(std::span<const Segment> segments, ir::MmaKind kind, std::span<const Blocks> blocks, bool experts,
                const TiledShape& shape, int sm_count) {
  double row_blocks = 0;
  double bytes = 0;
  for (const Segment& segment : segments) {
    row_blocks += static_cast<double>(ceil_div(segment.row_tiles(), shape.grid.job_tiles()));
    bytes += static_cast<double>(segment.expert_tile_bytes());
  }
  double token_blocks = 0;
  double job = 0;  // the mean
  for (const Blocks& some : blocks) token_blocks += some.count;
  for (const Blocks& some : blocks) job += some.count / token_blocks * job_time(segments[0], kind, shape, some.tokens);
  const double jobs = token_blocks * row_blocks * shape.splits;
  // Or else two blocks could share an SM while another idles.
  if (shape.footprint == Footprint::paired && jobs < kChainBlocksPerSm * sm_count) return kNever;
  // How many experts have tokens varies, so the last round of jobs is half empty on average.
  const double busiest = (experts && jobs > sm_count ? jobs / sm_count + 0.5 : std::ceil(jobs / sm_count)) * job;
  const double from_memory = bytes * (experts ? token_blocks : 1) / sm_count / kBytesFromMemory;
  const double adding =
      shape.splits > 1 ? kShortLaunch + jobs * result_bytes(shape, shape.block_tokens) / sm_count / kBytesFromL2 : 0;
  // The experts' gate and up must wait for the ids anyway.
  const double lost = shape.footprint == Footprint::chained ? 0 : kLostOverlap / (experts ? 2 : 1);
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
  for (const int tokens : {8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256}) {
    if (kind == ir::MmaKind::e4m3 && tokens <= kMostRowsWithoutE4m3) continue;
    const auto offer = [&](const WarpGrid& grid, Footprint footprint = Footprint::whole) {
      const bool fits =
          k_tiles % grid.depth == 0 && TiledResources(parts, kind, tokens, grid, footprint, target).x_stages >= 2;
      if (fits) shapes.push_back({tokens, grid, 1, footprint});
      return fits;
    };
    if (!target.is_hopper()) {
      // With two tiles a warp, each fragment of x that it loads serves two mma; with one, shared memory sets the pace.
      const int most_tokens = has_codebook ? 96 : 128;  // its decoder leaves fewer registers for sums
      if (tokens <= most_tokens) offer(tokens >= 64 ? WarpGrid{.tiles = 2, .rows = 4, .tokens = 2} : WarpGrid{});
      continue;
    }
    if (tokens > 32 || !offer({}, Footprint::chained)) offer({});
    if (tokens <= 16) offer({.rows = 4, .depth = 2}, Footprint::chained);
    if (tokens <= 16) offer({.depth = 2});
    if (tokens <= 128) offer(tokens <= 64 ? WarpGrid{.rows = 16} : WarpGrid{.tiles = 2});
    if (tokens <= 32) offer({}, Footprint::paired);
  }
  return shapes;
}

TiledShape choose_tiled_shape(const Matmul& op, std::span<const Segment> segments, int block_tokens,
                              const Target& target) {
  const bool experts = static_cast<bool>(op.expert_ids);
  TiledShape best;
  double least = kNever;
  const int k_tiles = segments[0].tiles->k_tiles(segments[0].matrix.cols);
  const int fewest_splits = op.batch_invariant && !experts ? invariant_splits(segments, k_tiles, target.sm_count) : 1;
  const ir::MmaKind kind = operand_kind(op, segments[0], target);
  const std::vector<TiledShape> shapes = tiled_shapes(segments, kind, target);
  const bool decided = std::ranges::find(shapes, block_tokens, &TiledShape::block_tokens) != shapes.end();
  for (TiledShape shape : shapes) {
    if (decided && shape.block_tokens != block_tokens) continue;
    if (op.batch_invariant && shape.grid.depth > 1) continue;
    if (experts ? !std::has_single_bit<unsigned>(shape.block_tokens) : shape.footprint == Footprint::paired) continue;
    const int most_splits =
        experts || op.batch_invariant ? fewest_splits : std::min(kMostSplits, k_tiles / shape.grid.depth);
    const std::vector<Blocks> blocks = expected_blocks(op, segments[0], shape.block_tokens);
    for (shape.splits = fewest_splits; shape.splits <= most_splits; ++shape.splits) {
      const double time = estimate(segments, kind, blocks, experts, shape, target.sm_count);
      if (time < least) std::tie(best, least) = std::pair(shape, time);
    }
  }
  return best;
}

}  // namespace bitmill::gpu

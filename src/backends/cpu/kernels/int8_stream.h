// One token's product. The tiles are read once, as they lie, so memory sets the pace.
#pragma once

#include "backends/cpu/kernels/codebook_stream.h"

namespace bitmill::cpu::BITMILL_LEVEL {

#define BITMILL_EACH_TILE BITMILL_UNROLL for (int r = 0; r < kPanelTiles; ++r)

/// A place in each tile of a panel, and how far beyond it to prefetch.
struct StreamCursor {
  const std::byte* first;
  int64_t tile_bytes;
  int64_t ahead;

  [[nodiscard]] BITMILL_INLINE const std::byte* in_tile(int64_t r) const { return first + r * tile_bytes; }
  BITMILL_INLINE void fetch_ahead(int64_t offset) const { BITMILL_EACH_TILE prefetch_soon(in_tile(r), ahead + offset); }
};

/// Adds one unit of a panel to the dot products of its groups, each of `Quads` quads. The tiles share each broadcast of
/// activations: with 4-bit codes, a core that runs two threads is short of instructions before it is short of memory.
template <int Quads, class Kind>
BITMILL_INLINE void dot_unit(const TileFormat& tile, StreamCursor unit, const int8_t* codes, I (*dots)[kPanelTiles]) {
  using Steps = Dot<Kind::kByteBits>;
  constexpr int kRun = std::min(Quads, Steps::kRun);
  BITMILL_UNROLL for (int line = 0; line < Kind::kUnitBytes; line += kCacheLine) unit.fetch_ahead(line);
  BITMILL_UNROLL for (int run = 0; run < kUnitQuads; run += kRun) {
    I* totals = dots[run / Quads];
    I partials[kPanelTiles];
    BITMILL_EACH_TILE partials[r] = Steps::begin(totals[r]);
    BITMILL_UNROLL for (int q = run; q < run + kRun; ++q) {
      BITMILL_EACH_TILE partials[r] = Steps::add(partials[r], Kind::quad(tile, unit.in_tile(r), q), codes, q);
    }
    BITMILL_EACH_TILE totals[r] = Steps::end(totals[r], partials[r]);
  }
}

/// Takes a group from each of `tiles` tiles in turn, so that they are read as so many streams.
template <int Quads, class Kind>
void stream_tiles(const Product& p, int64_t first_tile, int64_t tiles) {
  constexpr int kUnitGroups = kUnitQuads / Quads;
  const TileFormat& tile = *p.format;
  const bool has_min = static_cast<bool>(tile.format->min);
  const int group_units = kUnitGroups > 1 ? 1 : tile.input.group / kUnitCols;
  const int64_t tile_bytes = tile.tile_bytes(p.cols);
  const std::byte* weights = p.weights + first_tile * tile_bytes;
  // Near its end, each stream prefetches for its place in the next task, which this thread is likely to get.
  const auto cursor = [tile_bytes, tiles, end = weights + tile_bytes](const std::byte* at) {
    return StreamCursor{at, tile_bytes, kStreamAhead + (end - at <= kStreamAhead ? (tiles - 1) * tile_bytes : 0)};
  };
  const auto* x = static_cast<const QuantizedChunk*>(p.x);
  GroupNumbers numbers[kStreams];
  F sums[kStreams] = {};
  for (int64_t first = 0; first < p.cols; first += kChunkCols, x += p.x_stride) {
    const int cols = chunk_cols(p.cols, first);
    const int groups = tile.groups(cols);
    const int header_bytes = tile.header_bytes(cols);
    StreamCursor at = cursor(weights);
    for (int64_t t = 0; t < tiles; t += kPanelTiles, at.first = at.in_tile(kPanelTiles)) {
      for (int line = 0; line < header_bytes; line += kCacheLine) at.fetch_ahead(line);
      for (int r = 0; r < kPanelTiles; ++r) read_product_header(tile, at.in_tile(r), groups, numbers[t + r]);
      F sum[kPanelTiles];
      BITMILL_EACH_TILE sum[r] = sums[t + r];
      for (int64_t g = 0; has_min && g < groups; ++g) {
        BITMILL_EACH_TILE sum[r] = fma(numbers[t + r].values[groups + g], splat(x->sums[g]), sum[r]);
      }
      BITMILL_EACH_TILE sums[t + r] = sum[r];
    }
    weights += header_bytes;
    const int8_t* codes = x->codes;
    for (int64_t g = 0; g < groups; g += kUnitGroups) {
      at = cursor(weights);
      for (int64_t t = 0; t < tiles; t += kPanelTiles, at.first = at.in_tile(kPanelTiles)) {
        I dots[kUnitGroups][kPanelTiles];
        BITMILL_UNROLL for (int i = 0; i < kUnitGroups; ++i) BITMILL_EACH_TILE dots[i][r] = start_of(*x, g + i);
        StreamCursor unit = at;
        int64_t u = 0;
        do {
          dot_unit<Quads, Kind>(tile, unit, codes + u * kUnitCols, dots);
          unit.first += Kind::kUnitBytes;
        } while (++u < group_units);
        F sum[kPanelTiles];
        BITMILL_EACH_TILE sum[r] = sums[t + r];
        BITMILL_UNROLL for (int i = 0; i < kUnitGroups; ++i) {
          const F step = splat(x->steps[g + i]);
          BITMILL_EACH_TILE sum[r] = fma(scaled(dots[i][r], numbers[t + r].values[g + i]), step, sum[r]);
        }
        BITMILL_EACH_TILE sums[t + r] = sum[r];
      }
      weights += group_units * Kind::kUnitBytes;
      codes += group_units * kUnitCols;
    }
  }
  std::memcpy(p.sums + first_tile * kLanes, sums, tiles * sizeof(F));
}

#undef BITMILL_EACH_TILE

/// A codebook's tiles come as they are stored.
inline void stream_int8(const Product& p) {
  if (p.format->has_codebook()) return stream_codebook(p);
  with_codes(*p.format, [&]<class Kind>(Kind /*kind*/) {
    const auto stream = p.format->input.group < kUnitCols ? stream_tiles<4, Kind> : stream_tiles<8, Kind>;
    const int64_t tiles = p.panels * kPanelTiles;
    for (int64_t t = 0; t < tiles; t += kStreams) stream(p, t, std::min<int64_t>(kStreams, tiles - t));
  });
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

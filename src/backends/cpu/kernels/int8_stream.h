// One token's product. The tiles are read once, as they lie, so memory sets the pace.
#pragma once

#include "backends/cpu/kernels/int8_product.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// Adds one unit to the dot products of its groups, each of `Quads` quads.
template <int Quads, class Kind>
BITMILL_INLINE void dot_unit(const TileFormat& tile, const std::byte* unit, const int8_t* codes, I* dots) {
  using Steps = Dot<Kind::kByteBits>;
  constexpr int kRun = std::min(Quads, Steps::kRun);
  BITMILL_UNROLL for (int line = 0; line < Kind::kUnitBytes; line += kCacheLine) prefetch_soon(unit, kStreamAhead + line);
  BITMILL_UNROLL for (int run = 0; run < kUnitQuads; run += kRun) {
    I partial = Steps::begin(dots[run / Quads]);
    BITMILL_UNROLL for (int q = run; q < run + kRun; ++q) {
      partial = Steps::add(partial, Kind::quad(tile, unit, q), codes, q);
    }
    dots[run / Quads] = Steps::end(dots[run / Quads], partial);
  }
}

/// Takes a group from each of `tiles` tiles in turn, so that they are read as so many streams.
template <int Quads, class Kind>
void stream_tiles(const Product& p, int64_t first_tile, int tiles) {
  constexpr int kUnitGroups = kUnitQuads / Quads;
  const TileFormat& tile = *p.format;
  const bool has_min = static_cast<bool>(tile.format->min);
  const int group_units = kUnitGroups > 1 ? 1 : tile.input.group / kUnitCols;
  const int64_t tile_bytes = tile.tile_bytes(p.cols);
  const std::byte* weights = p.weights + first_tile * tile_bytes;
  const auto* x = static_cast<const QuantizedChunk*>(p.x);
  for (int line = 0; line < kStreamAhead; line += kCacheLine) {
    for (int t = 0; t < tiles; ++t) prefetch_soon(weights, t * tile_bytes + line);
  }
  GroupNumbers numbers[kStreams];
  F sums[kStreams] = {};
  for (int64_t first = 0; first < p.cols; first += kChunkCols, x += p.x_stride) {
    const int cols = chunk_cols(p.cols, first);
    const int groups = tile.groups(cols);
    const int header_bytes = tile.header_bytes(cols);
    for (int t = 0; t < tiles; ++t) {
      for (int line = 0; line < header_bytes; line += kCacheLine) {
        prefetch_soon(weights, t * tile_bytes + kStreamAhead + line);
      }
      read_product_header(tile, weights + t * tile_bytes, groups, numbers[t]);
    }
    weights += header_bytes;
    const int8_t* codes = x->codes;
    for (int64_t g = 0; g < groups; g += kUnitGroups) {
      for (int64_t t = 0; t < tiles; ++t) {
        I dots[kUnitGroups];
        BITMILL_UNROLL for (int i = 0; i < kUnitGroups; ++i) dots[i] = start_of(*x, g + i);
        int64_t u = 0;
        do {
          dot_unit<Quads, Kind>(tile, weights + t * tile_bytes + u * Kind::kUnitBytes, codes + u * kUnitCols, dots);
        } while (++u < group_units);
        F sum = sums[t];
        BITMILL_UNROLL for (int i = 0; i < kUnitGroups; ++i) {
          sum = fma(scaled(dots[i], numbers[t].values[g + i]), splat(x->steps[g + i]), sum);
          if (has_min) sum = fma(numbers[t].values[groups + g + i], splat(x->sums[g + i]), sum);
        }
        sums[t] = sum;
      }
      weights += group_units * Kind::kUnitBytes;
      codes += group_units * kUnitCols;
    }
  }
  std::memcpy(p.sums + first_tile * kLanes, sums, tiles * sizeof(F));
}

inline void stream_int8(const Product& p) {
  with_codes(*p.format, [&]<class Kind>(Kind /*kind*/) {
    const auto stream = p.format->input.group < kUnitCols ? stream_tiles<4, Kind> : stream_tiles<8, Kind>;
    const int64_t tiles = p.panels * kPanelTiles;
    for (int64_t t = 0; t < tiles; t += kStreams) stream(p, t, static_cast<int>(std::min<int64_t>(kStreams, tiles - t)));
  });
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

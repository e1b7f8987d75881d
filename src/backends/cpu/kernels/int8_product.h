// Integer codes times int8 activations. For each group, and each row in its own lane:
//
//   sum += float(offset + dot(weight bytes, activation bytes)) * scale * group_scale + min * activation sum
//
// One token streams through the tiles as they are. More tokens share a chunk that is unpacked once. Both do the same
// arithmetic in the same order, so a token's result does not depend on the others.
#pragma once

#include "backends/cpu/kernels/tile.h"

namespace bitmill::cpu::BITMILL_LEVEL {

constexpr int kPanelRows = kPanelTiles * kLanes;
constexpr int64_t kStreamAhead = 4096;  // bytes

BITMILL_INLINE I activation_quad(const int8_t* codes, int q) { return splat(load<int32_t>(codes + 4 * q)); }

/// `Quads` is the quads of one group in one unit.
template <int Quads, class Kind>
F stream_tile(Kind /*kind*/, const Product& p, const std::byte* weights) {
  using Steps = Dot<Kind::kByteBits>;
  constexpr int kRun = std::min(Quads, Steps::kRun);
  constexpr int kUnitGroups = kUnitQuads / Quads;
  const TileFormat& tile = *p.format;
  const bool has_min = static_cast<bool>(tile.format->min);
  const int group_units = kUnitGroups > 1 ? 1 : tile.input.group / kUnitCols;
  const auto* x = static_cast<const QuantizedChunk*>(p.x);
  F total{};
  for (int64_t first = 0; first < p.cols; first += kChunkCols, x += p.x_stride) {
    const int cols = chunk_cols(p.cols, first);
    const int groups = tile.groups(cols);
    const int header_bytes = tile.header_bytes(cols);
    for (int line = 0; line < header_bytes; line += kCacheLine) prefetch(weights, kStreamAhead + line);
    GroupNumbers numbers;
    read_header(tile, weights, groups, numbers);
    weights += header_bytes;
    const int8_t* codes = x->codes;
    F sum{};
    for (int g = 0; g < groups; g += kUnitGroups) {
      I dots[kUnitGroups];
      BITMILL_UNROLL for (int i = 0; i < kUnitGroups; ++i) dots[i] = splat(x->offsets[g + i]);
      int units = group_units;
      do {
        BITMILL_UNROLL for (int line = 0; line < Kind::kUnitBytes; line += kCacheLine) {
          prefetch(weights, kStreamAhead + line);
        }
        BITMILL_UNROLL for (int run = 0; run < kUnitQuads; run += kRun) {
          I partial = Steps::begin(dots[run / Quads]);
          BITMILL_UNROLL for (int q = run; q < run + kRun; ++q) {
            partial = Steps::add(partial, Kind::quad(tile, weights, q), activation_quad(codes, q));
          }
          dots[run / Quads] = Steps::end(dots[run / Quads], partial);
        }
        weights += Kind::kUnitBytes;
        codes += kUnitCols;
      } while (--units > 0);
      BITMILL_UNROLL for (int i = 0; i < kUnitGroups; ++i) {
        sum = fma(to_float(dots[i]), numbers.values[g + i] * x->group_scales[g + i], sum);
        if (has_min) sum = fma(numbers.values[groups + g + i], splat(x->sums[g + i]), sum);
      }
    }
    total = fma(sum, splat(x->scale), total);
  }
  return total;
}

inline void multiply_one_token(const Product& p) {
  const int64_t tile_bytes = p.format->tile_bytes(p.cols);
  with_codes(*p.format, [&](auto kind) {
    for (int64_t t = 0; t < p.panels * kPanelTiles; ++t) {
      const std::byte* weights = p.weights + t * tile_bytes;
      const bool short_groups = p.format->input.group < kUnitCols;
      store(p.sums + t * kLanes, short_groups ? stream_tile<4>(kind, p, weights) : stream_tile<8>(kind, p, weights));
    }
  });
}

/// One chunk of a panel, and the weights to fetch while it is in use.
struct PanelChunk {
  UnpackedChunk tiles[kPanelTiles];
  int groups;
  int group_quads;
  bool has_min;
  bool chunk_scale;
  bool first;  // of the row: the sums hold nothing yet
  const std::byte* next;
  int64_t tile_bytes;
  int fetched;  // bytes of each tile of `next`
  int fetch_end;
  int fetch_step;  // with each group
};

BITMILL_INLINE void fetch_some(PanelChunk& w) {
  int fetched = w.fetched;
  for (const int end = std::min(w.fetch_end, fetched + w.fetch_step); fetched < end; fetched += kCacheLine) {
    BITMILL_UNROLL for (int r = 0; r < kPanelTiles; ++r) prefetch(w.next, r * w.tile_bytes + fetched);
  }
  w.fetched = fetched;
}

// The loop over every accumulator of a pass: token t, tile r.
#define BITMILL_EACH_SUM \
  BITMILL_UNROLL for (int t = 0; t < Tokens; ++t) BITMILL_UNROLL for (int r = 0; r < kPanelTiles; ++r)

template <int Bits, int Quads, int Tokens>
void multiply_chunk(PanelChunk& w, const QuantizedChunk* x, float* out) {
  using Steps = Dot<Bits>;
  constexpr int kRun = std::min(Quads, Steps::kRun);
  F sums[Tokens][kPanelTiles] = {};
  for (int64_t g = 0, quad = 0; g < w.groups; ++g) {
    fetch_some(w);
    I dots[Tokens][kPanelTiles];
    BITMILL_EACH_SUM dots[t][r] = splat(x[t].offsets[g]);
    const int64_t end = quad + w.group_quads;
    do {
      I partials[Tokens][kPanelTiles];
      BITMILL_EACH_SUM partials[t][r] = Steps::begin(dots[t][r]);
      BITMILL_UNROLL for (int q = 0; q < kRun; ++q) {
        BITMILL_EACH_SUM {
          const I activations = activation_quad(x[t].codes + 4 * quad, q);
          partials[t][r] = Steps::add(partials[t][r], w.tiles[r].quads[quad + q], activations);
        }
      }
      BITMILL_EACH_SUM dots[t][r] = Steps::end(dots[t][r], partials[t][r]);
      quad += kRun;
    } while (quad < end);
    if (w.chunk_scale) {
      BITMILL_EACH_SUM sums[t][r] = fma(to_float(dots[t][r]), w.tiles[r].numbers.values[g], sums[t][r]);
    } else {
      BITMILL_EACH_SUM {
        sums[t][r] = fma(to_float(dots[t][r]), w.tiles[r].numbers.values[g] * x[t].group_scales[g], sums[t][r]);
      }
    }
    if (w.has_min) {
      BITMILL_EACH_SUM sums[t][r] = fma(w.tiles[r].numbers.values[w.groups + g], splat(x[t].sums[g]), sums[t][r]);
    }
  }
  if (w.first) std::memset(out, 0, sizeof sums);
  BITMILL_EACH_SUM {
    float* total = out + t * kPanelRows + r * kLanes;
    store(total, fma(sums[t][r], splat(x[t].scale), load<F>(total)));
  }
}

#undef BITMILL_EACH_SUM

/// Whole passes, then the rest in pairs and a single token.
template <int Bits, int Quads>
void multiply_chunk(PanelChunk& w, const QuantizedChunk* x, int64_t tokens, float* out) {
  int64_t t = 0;
  for (; t + kPanelTokens <= tokens; t += kPanelTokens) {
    multiply_chunk<Bits, Quads, kPanelTokens>(w, x + t, out + t * kPanelRows);
  }
  for (; t + 2 <= tokens; t += 2) multiply_chunk<Bits, Quads, 2>(w, x + t, out + t * kPanelRows);
  if (t < tokens) multiply_chunk<Bits, Quads, 1>(w, x + t, out + t * kPanelRows);
}

template <int Bits>
auto chunk_multiplier(const TileFormat& tile) {
  using Function = void (*)(PanelChunk&, const QuantizedChunk*, int64_t, float*);
  constexpr int kLongRun = std::min(kUnitQuads, Dot<Bits>::kRun);
  constexpr int kShortRun = std::min(kUnitQuads / 2, kLongRun);
  return tile.input.group < kUnitCols ? Function{multiply_chunk<Bits, kShortRun>} : multiply_chunk<Bits, kLongRun>;
}

/// Where sums never saturate, one kernel serves every width.
inline auto chunk_multiplier(const TileFormat& tile) {
  if constexpr (Dot<8>::kRun < kUnitQuads) {
    if (tile.byte_bits <= 4) return chunk_multiplier<4>(tile);
    if (tile.byte_bits <= 6) return chunk_multiplier<6>(tile);
  }
  return chunk_multiplier<8>(tile);
}

inline void multiply_int8(const Product& p) {
  if (p.tokens == 1) return multiply_one_token(p);
  const TileFormat& tile = *p.format;
  const auto multiply = chunk_multiplier(tile);
  PanelChunk w;
  w.group_quads = tile.input.group / 4;
  w.has_min = static_cast<bool>(tile.format->min);
  w.chunk_scale = tile.input.chunk_scale;
  w.tile_bytes = tile.tile_bytes(p.cols);
  w.fetch_end = tile.chunk_bytes;
  w.fetch_step =
      static_cast<int>(ceil_div<int64_t>(w.fetch_end, tile.groups(kChunkCols) * ceil_div(p.tokens, kPanelTokens)));
  const int64_t panel_bytes = kPanelTiles * w.tile_bytes;
  const auto* x = static_cast<const QuantizedChunk*>(p.x);
  const std::byte* chunks = p.weights;
  for (int64_t first = 0; first < p.cols; first += kChunkCols, x += p.x_stride, chunks += tile.chunk_bytes) {
    const int cols = chunk_cols(p.cols, first);
    w.groups = tile.groups(cols);
    w.first = first == 0;
    for (int64_t panel = 0; panel < p.panels; ++panel) {
      const std::byte* chunk = chunks + panel * panel_bytes;
      for (int r = 0; r < kPanelTiles; ++r) unpack(tile, chunk + r * w.tile_bytes, cols, w.tiles[r]);
      // After the last chunk comes the next task, which this thread is likely to get.
      const bool last_chunk = first + kChunkCols >= p.cols;
      const std::byte* next_round = last_chunk ? p.weights + p.panels * panel_bytes : chunks + tile.chunk_bytes;
      w.next = panel + 1 < p.panels ? chunk + panel_bytes : next_round;
      w.fetched = 0;
      multiply(w, x, p.tokens, p.sums + panel * p.tokens * kPanelRows);
    }
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

// Many tokens' product. A chunk of a panel is unpacked once into the first-level cache, and the tokens pass over it a
// few at a time, so the multipliers set the pace.
#pragma once

#include "backends/cpu/kernels/int8_product.h"

namespace bitmill::cpu::BITMILL_LEVEL {

constexpr int kPanelRows = kPanelTiles * kLanes;

struct UnpackedTile {
  U quads[kChunkCols / 4];
  GroupNumbers numbers;
  F excess[kMaxGroups];
};

struct PanelChunk {
  UnpackedTile tiles[kPanelTiles];
  int groups;
  int group_quads;
  bool has_min;
};

inline void unpack(const TileFormat& tile, const std::byte* chunk, int cols, UnpackedTile& out) {
  const int groups = tile.groups(cols);
  read_product_header(tile, chunk, groups, out.numbers);
  for (int g = 0; g < groups; ++g) out.excess[g] = out.numbers.values[g] * -kRounder;
  unpack_quads(tile, chunk, cols, out.quads);
}

/// Memory to prefetch into the second-level cache, a share with each pass: all at once would stall the core.
class Lookahead {
 public:
  Lookahead(const void* first, int64_t bytes, int64_t passes)
      : first_(first), bytes_(bytes), share_(ceil_div(bytes, passes)) {}

  BITMILL_INLINE void fetch_share() {
    for (const int64_t end = std::min(bytes_, done_ + share_); done_ < end; done_ += kCacheLine)
      prefetch(first_, done_);
  }

 private:
  const void* first_;
  int64_t bytes_;
  int64_t share_;
  int64_t done_ = 0;
};

// The loop over every accumulator of a pass: token t, tile r.
#define BITMILL_EACH_SUM \
  BITMILL_UNROLL for (int t = 0; t < Tokens; ++t) BITMILL_UNROLL for (int r = 0; r < kPanelTiles; ++r)

/// Adds a chunk to the sums of a few tokens. A group is `Quads` quads, or if `Wide` any multiple of that.
template <int Bits, int Quads, bool Wide, int Tokens>
void pass(const PanelChunk& w, const QuantizedChunk* x, float* out) {
  using Steps = Dot<Bits>;
  constexpr int kRun = std::min(Quads, Steps::kRun);
  F sums[Tokens][kPanelTiles];
  BITMILL_EACH_SUM sums[t][r] = load<F>(out + t * kPanelRows + r * kLanes);
  // The mins go first, while the sums are in registers: the dot products push them out.
  for (int64_t g = 0; w.has_min && g < w.groups; ++g) {
    BITMILL_EACH_SUM sums[t][r] = fma(w.tiles[r].numbers.values[w.groups + g], splat(x[t].sums[g]), sums[t][r]);
  }
  for (int64_t g = 0, quad = 0; g < w.groups; ++g) {
    I dots[Tokens][kPanelTiles];
    BITMILL_EACH_SUM dots[t][r] = start_of(x[t], g);
    const int64_t end = quad + w.group_quads;
    do {
      BITMILL_UNROLL for (int run = 0; run < Quads; run += kRun) {
        I partials[Tokens][kPanelTiles];
        BITMILL_EACH_SUM partials[t][r] = Steps::begin(dots[t][r]);
        BITMILL_UNROLL for (int q = run; q < run + kRun; ++q) {
          BITMILL_EACH_SUM {
            partials[t][r] = Steps::add(partials[t][r], w.tiles[r].quads[quad + q], x[t].codes + 4 * quad, q);
          }
        }
        BITMILL_EACH_SUM dots[t][r] = Steps::end(dots[t][r], partials[t][r]);
      }
      quad += Quads;
    } while (Wide && quad < end);
    BITMILL_EACH_SUM {
      const F product = scaled(dots[t][r], w.tiles[r].numbers.values[g], w.tiles[r].excess[g]);
      sums[t][r] = fma(product, splat(x[t].steps[g]), sums[t][r]);
    }
  }
  BITMILL_EACH_SUM store(out + t * kPanelRows + r * kLanes, sums[t][r]);
}

#undef BITMILL_EACH_SUM

/// The passes of one width of code, by how many tokens they take.
struct Passes {
  using Function = void (*)(const PanelChunk&, const QuantizedChunk*, float*);
  Function whole;
  Function pair;
  Function single;
};

template <int Bits, int Quads, bool Wide>
constexpr Passes kPasses{pass<Bits, Quads, Wide, kPanelTokens>, pass<Bits, Quads, Wide, 2>, pass<Bits, Quads, Wide, 1>};

template <int Bits>
Passes passes_for(const TileFormat& tile) {
  if (tile.input.group > kUnitCols) return kPasses<Bits, Dot<Bits>::kRun, true>;
  return tile.input.group < kUnitCols ? kPasses<Bits, kUnitQuads / 2, false> : kPasses<Bits, kUnitQuads, false>;
}

/// Where sums never saturate, one kernel serves every width.
inline Passes passes_for(const TileFormat& tile) {
  if constexpr (Dot<8>::kRun < kUnitQuads) {
    if (tile.byte_bits <= 4) return passes_for<4>(tile);
    if (tile.byte_bits <= 6) return passes_for<6>(tile);
    if (tile.byte_bits == 7) return passes_for<7>(tile);
  }
  return passes_for<8>(tile);
}

inline void multiply_int8(const Product& p) {
  const TileFormat& tile = *p.format;
  const Passes passes = passes_for(tile);
  const int64_t tile_bytes = tile.tile_bytes(p.cols);
  const int64_t panel_bytes = kPanelTiles * tile_bytes;
  const int64_t pass_count = std::max<int64_t>(1, p.tokens / kPanelTokens);
  PanelChunk w;
  w.group_quads = tile.input.group / 4;
  w.has_min = static_cast<bool>(tile.format->min);
  std::memset(p.sums, 0, p.panels * p.tokens * kPanelRows * sizeof(float));
  const auto* x = static_cast<const QuantizedChunk*>(p.x);
  const std::byte* chunks = p.weights;
  for (int64_t first = 0; first < p.cols; first += kChunkCols, x += p.x_stride, chunks += tile.chunk_bytes) {
    const int cols = chunk_cols(p.cols, first);
    w.groups = tile.groups(cols);
    // After the last chunk comes the next task, which this thread is likely to get.
    const bool last = first + kChunkCols >= p.cols;
    const std::byte* next_chunks = last ? p.weights + p.panels * panel_bytes : chunks + tile.chunk_bytes;
    Lookahead next_x(last ? p.x : x + p.x_stride, p.tokens * sizeof *x, p.panels * pass_count);
    for (int64_t panel = 0; panel < p.panels; ++panel) {
      const std::byte* chunk = chunks + panel * panel_bytes;
      for (int r = 0; r < kPanelTiles; ++r) unpack(tile, chunk + r * tile_bytes, cols, w.tiles[r]);
      const std::byte* next = panel + 1 < p.panels ? chunk + panel_bytes : next_chunks;
      Lookahead next_tiles[kPanelTiles] = {{next, tile.chunk_bytes, pass_count},
                                           {next + tile_bytes, tile.chunk_bytes, pass_count}};
      float* out = p.sums + panel * p.tokens * kPanelRows;
      for (int64_t t = 0; t < p.tokens;) {
        next_x.fetch_share();
        for (Lookahead& weights : next_tiles) weights.fetch_share();
        const int64_t left = p.tokens - t;
        (left >= kPanelTokens ? passes.whole : left >= 2 ? passes.pair : passes.single)(w, x + t, out + t * kPanelRows);
        t += left >= kPanelTokens ? kPanelTokens : std::min<int64_t>(left, 2);
      }
    }
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

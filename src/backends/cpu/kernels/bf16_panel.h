// Many tokens' product on a matrix unit, such as AMX. A few chunks of a panel are decoded to bf16,
// and the tokens pass over them 32 at a time.
//
// The unit multiplies int8 twice as fast. But then every group of 16 or 32 columns would have to leave the unit to be
// scaled, which takes longer than the products do. In bf16 the scales are in the weights, and the sums stay put.
//
// `Unit` has eight registers of 16 rows, and the instructions of emulated_matrix_unit.h.
#pragma once

#include "backends/cpu/kernels/int8_panel.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// In one pass. These fit the first-level cache, which the activations pass by. With fewer, the sums would go through
/// memory too often.
constexpr int kBf16Chunks = 2;

/// A tile's chunk as the unit takes it: each lane has two adjacent columns of its row.
struct Bf16Tile {
  U pairs[kChunkCols / 2];
};

/// Rounds halves away from zero. That would carry out of a NaN with every bit set, which `plain_nan` prevents.
BITMILL_INLINE U bf16_pair(F low, F high) { return (U(low) + 0x8000U) >> 16 | ((U(high) + 0x8000U) & 0xFFFF0000U); }

BITMILL_INLINE F plain_nan(F v) {
  return I(magnitude(v)) > 0x7F800000 ? splat(std::numeric_limits<float>::quiet_NaN()) : v;
}

inline void decode_to_bf16(const TileFormat& tile, const std::byte* chunk, int cols, Bf16Tile& out) {
  const int groups = tile.groups(cols);
  GroupNumbers numbers;
  read_header(tile, chunk, groups, numbers);
  U quads[kChunkCols / 4];
  unpack_quads(tile, chunk, cols, quads);
  const uint32_t flip = tile.signed_bytes ? 0x80808080U : 0;
  const auto bias = static_cast<float>(tile.input.bias + (tile.signed_bytes ? 128 : 0));
  const int group_quads = tile.input.group / 4;
  for (int g = 0; g < groups; ++g) {
    const F scale = plain_nan(numbers.values[g]);
    const F min = plain_nan(fma(scale, splat(-bias), tile.format->min ? numbers.values[groups + g] : F{}));
    // The middle bytes are masked where they lie.
    const F scale_1 = scale * 0x1p-8F;
    const F scale_2 = scale * 0x1p-16F;
    for (int q = g * group_quads; q < (g + 1) * group_quads; ++q) {
      const U bytes = quads[q] ^ flip;
      out.pairs[2 * q] =
          bf16_pair(fma(to_float(I(bytes & 0xFFU)), scale, min), fma(to_float(I(bytes & 0xFF00U)), scale_1, min));
      out.pairs[2 * q + 1] =
          bf16_pair(fma(to_float(I(bytes & 0xFF0000U)), scale_2, min), fma(to_float(I(bytes >> 24)), scale, min));
    }
  }
}

/// The columns of a panel that the tokens pass over, and where the first token's activations for them are.
struct Bf16Panel {
  Bf16Tile tiles[kBf16Chunks][kPanelTiles];
  int cols;
  const Bf16Chunk* x;
  int64_t x_stride;
  bool starts_sums;
};

/// Adds to the sums of 16 tokens from `token` on, or 32 if `Two`. Registers 0 to 3 have the sums, 4 and 5 the
/// activations, and 6 and 7 the weights. Each step prefetches a share of `next`.
template <bool Two, class Unit>
BITMILL_INLINE void pass_bf16(Unit& unit, const Bf16Panel& panel, int64_t token, float* all_sums,
                              Lookahead (&next)[3]) {
  constexpr int64_t kSumBytes = kPanelRows * sizeof(float);
  float* sums = all_sums + token * kPanelRows;
  float* later = sums + kMatrixRows * kPanelRows;
  if (panel.starts_sums) {
    unit.template zero<0>();
    unit.template zero<1>();
    unit.template zero<2>();
    unit.template zero<3>();
  } else {
    unit.template load<0>(sums, kSumBytes);
    unit.template load<1>(sums + kLanes, kSumBytes);
    if constexpr (Two) {
      unit.template load<2>(later, kSumBytes);
      unit.template load<3>(later + kLanes, kSumBytes);
    }
  }
  for (int first = 0; first < panel.cols; first += kChunkCols) {
    const Bf16Tile* w = panel.tiles[first / kChunkCols];
    const Bf16Chunk* x = panel.x + first / kChunkCols * panel.x_stride + token;
    for (int col = 0, end = chunk_cols(panel.cols, first); col < end; col += kUnitCols) {
      unit.template load_once<4>(x[0].values + col, sizeof *x);
      unit.template load<6>(w[0].pairs + col / 2, kVectorBytes);
      unit.template multiply<0, 4, 6>();
      unit.template load<7>(w[1].pairs + col / 2, kVectorBytes);
      unit.template multiply<1, 4, 7>();
      if constexpr (Two) {
        unit.template load_once<5>(x[kMatrixRows].values + col, sizeof *x);
        unit.template multiply<2, 5, 6>();
        unit.template multiply<3, 5, 7>();
      }
      for (Lookahead& memory : next) memory.fetch_share();
    }
  }
  unit.template store<0>(sums, kSumBytes);
  unit.template store<1>(sums + kLanes, kSumBytes);
  if constexpr (Two) {
    unit.template store<2>(later, kSumBytes);
    unit.template store<3>(later + kLanes, kSumBytes);
  }
}

template <class Unit>
void multiply_bf16(const Product& p) {
  static_assert(kUnitCols == 2 * kMatrixRows, "a register of weights is one unit");
  constexpr int kPassCols = kBf16Chunks * kChunkCols;
  const TileFormat& tile = *p.format;
  const int64_t tile_bytes = tile.tile_bytes(p.cols);
  const int64_t pass_bytes = kBf16Chunks * tile.chunk_bytes;
  const int64_t steps = ceil_div(p.tokens, 2 * kMatrixRows) * (kPassCols / kUnitCols);  // of one panel
  const auto weights_at = [&](int64_t panel, int64_t first) {
    return p.weights + panel * kPanelTiles * tile_bytes + first / kChunkCols * tile.chunk_bytes;
  };
  const auto x_at = [&](int64_t first) { return static_cast<const Bf16Chunk*>(p.x) + first / kChunkCols * p.x_stride; };
  Unit unit;
  Bf16Panel w;
  w.x_stride = p.x_stride;
  for (int64_t first = 0; first < p.cols; first += kPassCols) {
    w.cols = static_cast<int>(std::min<int64_t>(kPassCols, p.cols - first));
    w.x = x_at(first);
    w.starts_sums = first == 0;
    const int64_t next_first = first + kPassCols < p.cols ? first + kPassCols : 0;
    for (int64_t panel = 0; panel < p.panels; ++panel) {
      for (int col = 0; col < w.cols; col += kChunkCols) {
        for (int r = 0; r < kPanelTiles; ++r) {
          decode_to_bf16(tile, weights_at(panel, first + col) + r * tile_bytes, chunk_cols(w.cols, col),
                         w.tiles[col / kChunkCols][r]);
        }
      }

      // Each panel prefetches the next, and the last few also a chunk of the next activations each.
      const std::byte* after = panel + 1 < p.panels ? weights_at(panel + 1, first) : weights_at(0, next_first);
      const int64_t x_col = next_first + (p.panels - 1 - panel) * kChunkCols;
      const bool fetches_x = x_col < std::min(p.cols, next_first + kPassCols);
      Lookahead next[] = {{x_at(fetches_x ? x_col : 0), fetches_x ? p.tokens * int64_t{sizeof(Bf16Chunk)} : 0, steps},
                          {after, pass_bytes, steps},
                          {after + tile_bytes, pass_bytes, steps}};
      float* sums = p.sums + panel * p.tokens * kPanelRows;
      int64_t token = 0;
      for (; token + kMatrixRows < p.tokens; token += 2 * kMatrixRows) pass_bf16<true>(unit, w, token, sums, next);
      if (token < p.tokens) pass_bf16<false>(unit, w, token, sums, next);
    }
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

// Products in f32: for float weights, and for both halves of attention.
#pragma once

#include "backends/cpu/kernels/tile.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// c += a b, where b has one or two vectors of columns.
struct FloatBlock {
  const float* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride;   // bytes from one row of b to the next
  int64_t b_between;  // bytes from its first vector to its second
  int64_t depth;
  float* c;
  int64_t c_stride;
  int64_t fetch_ahead = 0;  // if not 0, what lies this many bytes after b is prefetched
};

constexpr int kFloatRows = 6;

template <Encoding Type, int Rows, int Vectors>
void multiply_rows(const FloatBlock& block, const float* a, float* c) {
  // Few rows make few chains of dependent additions, so those are split further.
  constexpr int kChains = Rows == 1 ? 4 : Rows == 2 ? 2 : 1;
  const FloatBlock m = block;
  F sums[kChains][Rows][Vectors] = {};
  const std::byte* b = m.b;
  const auto step = [&](int64_t k, F(&chain)[Rows][Vectors]) __attribute__((always_inline)) {
    F columns[Vectors];
    BITMILL_UNROLL for (int v = 0; v < Vectors; ++v) {
      if constexpr (Type != Encoding::f32 || Rows < kFloatRows) prefetch(b, v * m.b_between + m.fetch_ahead);
      columns[v] = load_numbers<Type>(b + v * m.b_between);
    }
    BITMILL_UNROLL for (int r = 0; r < Rows; ++r) {
      BITMILL_UNROLL for (int v = 0; v < Vectors; ++v) {
        chain[r][v] = fma(splat(a[r * m.a_stride + k]), columns[v], chain[r][v]);
      }
    }
    b += m.b_stride;
  };
  int64_t k = 0;
  for (; k + kChains <= m.depth; k += kChains) {
    BITMILL_UNROLL for (int i = 0; i < kChains; ++i) step(k + i, sums[i]);
  }
  for (; k < m.depth; ++k) step(k, sums[0]);
  BITMILL_UNROLL for (int r = 0; r < Rows; ++r) {
    BITMILL_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* out = c + r * m.c_stride + v * kLanes;
      BITMILL_UNROLL for (int i = 1; i < kChains; ++i) sums[0][r][v] += sums[i][r][v];
      store(out, load<F>(out) + sums[0][r][v]);
    }
  }
}

template <Encoding Type, int Vectors>
void multiply_block(const FloatBlock& m, int64_t rows) {
  for (int64_t r = 0; r < rows;) {
    const float* a = m.a + r * m.a_stride;
    float* c = m.c + r * m.c_stride;
    if (rows - r >= kFloatRows) {
      multiply_rows<Type, kFloatRows, Vectors>(m, a, c);
      r += kFloatRows;
    } else if (rows - r >= 4) {
      multiply_rows<Type, 4, Vectors>(m, a, c);
      r += 4;
    } else if (rows - r >= 2) {
      multiply_rows<Type, 2, Vectors>(m, a, c);
      r += 2;
    } else {
      multiply_rows<Type, 1, Vectors>(m, a, c);
      r += 1;
    }
  }
}

/// Up to this many rows, converting b again for each pass costs less than converting it once into memory.
constexpr int64_t kRowsWithoutWidening = 2 * kFloatRows;

inline void decode_integer_codes(const TileFormat& tile, const std::byte* chunk, int cols, F* out) {
  UnpackedChunk unpacked;
  unpack(tile, chunk, cols, unpacked);
  const int groups = tile.groups(cols);
  for (int col = 0; col < cols; ++col) {
    const int g = col / tile.input.group;
    const U top = unpacked.quads[col / 4] << (24 - col % 4 * 8);
    const I code = (tile.signed_bytes ? I(top) >> 24 : I(top >> 24)) - tile.input.bias;
    const F min = tile.format->min ? unpacked.numbers.values[groups + g] : F{};
    out[col] = fma(to_float(code), unpacked.numbers.values[g], min);
  }
}

inline void decode(const TileFormat& tile, const std::byte* chunk, int cols, float* values) {
  F* out = reinterpret_cast<F*>(values);
  const Format& f = *tile.format;
  if (tile.input.integer) return decode_integer_codes(tile, chunk, cols, out);
  if (f.is_dense()) return widen(f.code.encoding, chunk, cols, splat(1.0F), out);
  GroupNumbers numbers;
  read_header(tile, chunk, tile.groups(cols), numbers);
  const std::byte* codes = chunk + tile.header_bytes(cols);
  for (int g = 0; g < tile.groups(cols); ++g, codes += f.group * kLanes * tile.code_bits / 8) {
    widen(f.code.encoding, codes, f.group, numbers.values[g], out + g * f.group);
  }
}

inline void multiply_float(const Product& p) {
  constexpr int64_t kRows = kPanelTiles * kLanes;
  const TileFormat& tile = *p.format;
  const Encoding type = tile.format->code.encoding;
  const bool in_place = tile.format->is_dense() && p.tokens <= kRowsWithoutWidening;
  const int64_t tile_bytes = tile.tile_bytes(p.cols);
  std::memset(p.sums, 0, p.panels * p.tokens * kRows * sizeof(float));
  F decoded[kPanelTiles][kChunkCols];
  for (int64_t index = 0; index * kChunkCols < p.cols; ++index) {
    const int cols = chunk_cols(p.cols, index * kChunkCols);
    const float* x = static_cast<const FloatChunk*>(p.x)[index * p.x_stride].values;
    for (int64_t panel = 0; panel < p.panels; ++panel) {
      const std::byte* chunk = p.weights + panel * kPanelTiles * tile_bytes + index * tile.chunk_bytes;
      float* sums = p.sums + panel * p.tokens * kRows;
      if (in_place) {
        const FloatBlock m{x, kChunkCols, chunk, kLanes * bytes_of(type), tile_bytes, cols, sums, kRows, 2048};
        if (type == Encoding::f32) multiply_block<Encoding::f32, kPanelTiles>(m, p.tokens);
        if (type == Encoding::f16) multiply_block<Encoding::f16, kPanelTiles>(m, p.tokens);
        if (type == Encoding::bf16) multiply_block<Encoding::bf16, kPanelTiles>(m, p.tokens);
        continue;
      }
      for (int r = 0; r < kPanelTiles; ++r) {
        decode(tile, chunk + r * tile_bytes, cols, reinterpret_cast<float*>(decoded[r]));
      }
      const auto* b = reinterpret_cast<const std::byte*>(decoded);
      multiply_block<Encoding::f32, kPanelTiles>({x, kChunkCols, b, kVectorBytes, sizeof decoded[0], cols, sums, kRows},
                                                 p.tokens);
    }
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

// Products in f32: for float weights, and for both halves of attention.
#pragma once

#include "backends/cpu/kernels/tile.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// c += a b, where b has a few vectors of columns.
struct FloatBlock {
  const float* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride;   // bytes from one row of b to the next
  int64_t b_between;  // bytes from one of its vectors to the next
  int64_t depth;
  float* c;
  int64_t c_stride;
  int64_t fetch_ahead = 0;  // what lies this many bytes after b is prefetched
};

constexpr int kFloatRows = 6;

template <Encoding Type, int Rows, int Vectors>
void multiply_rows(const FloatBlock& block, const float* a, float* c) {
  const FloatBlock m = block;
  F sums[Rows][Vectors] = {};
  const std::byte* b = m.b;
  BITMILL_PRAGMA(GCC unroll 2)
  for (int64_t k = 0; k < m.depth; ++k, b += m.b_stride) {
    F columns[Vectors];
    BITMILL_UNROLL for (int v = 0; v < Vectors; ++v) {
      if constexpr (Type != Encoding::f32 || Rows < kFloatRows) prefetch_soon(b, v * m.b_between + m.fetch_ahead);
      columns[v] = load_numbers<Type>(b + v * m.b_between);
    }
    BITMILL_UNROLL for (int r = 0; r < Rows; ++r) {
      BITMILL_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = fma(splat(a[r * m.a_stride + k]), columns[v], sums[r][v]);
      }
    }
  }
  BITMILL_UNROLL for (int r = 0; r < Rows; ++r) {
    BITMILL_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* out = c + r * m.c_stride + v * kLanes;
      store(out, load<F>(out) + sums[r][v]);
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
  const int groups = tile.groups(cols);
  GroupNumbers numbers;
  read_header(tile, chunk, groups, numbers);
  U quads[kChunkCols / 4];
  unpack_quads(tile, chunk, cols, quads);
  for (int col = 0; col < cols; ++col) {
    const int g = col / tile.input.group;
    const U top = quads[col / 4] << (24 - col % 4 * 8);
    const I code = (tile.signed_bytes ? I(top) >> 24 : I(top >> 24)) - tile.input.bias;
    const F min = tile.format->min ? numbers.values[groups + g] : F{};
    out[col] = fma(to_float(code), numbers.values[g], min);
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

/// One chunk of every panel, for a few tokens, as the weights lie.
template <Encoding Type>
void stream_floats(FloatBlock m, int64_t panels, int64_t tokens) {
  const auto advance = [&](int64_t count) {
    m.b += count * kPanelTiles * m.b_between;
    m.c += count * tokens * m.c_stride;
  };
  constexpr int kStreamPanels = kStreams / kPanelTiles;
  for (; tokens == 1 && panels >= kStreamPanels; panels -= kStreamPanels, advance(kStreamPanels)) {
    multiply_rows<Type, 1, kStreams>(m, m.a, m.c);
  }
  for (; panels > 0; --panels, advance(1)) multiply_block<Type, kPanelTiles>(m, tokens);
}

inline void multiply_float(const Product& p) {
  constexpr int64_t kRows = kPanelTiles * kLanes;
  const TileFormat& tile = *p.format;
  const Encoding type = tile.format->code.encoding;
  const int64_t tile_bytes = tile.tile_bytes(p.cols);
  std::memset(p.sums, 0, p.panels * p.tokens * kRows * sizeof(float));
  F decoded[kPanelTiles][kChunkCols];
  for (int64_t index = 0; index * kChunkCols < p.cols; ++index) {
    const int cols = chunk_cols(p.cols, index * kChunkCols);
    const float* x = static_cast<const FloatChunk*>(p.x)[index * p.x_stride].values;
    const std::byte* chunk = p.weights + index * tile.chunk_bytes;
    if (tile.format->is_dense() && p.tokens <= kRowsWithoutWidening) {
      const FloatBlock m{x, kChunkCols, chunk, kLanes * bytes_of(type), tile_bytes, cols, p.sums, kRows, kStreamAhead};
      if (type == Encoding::f32) stream_floats<Encoding::f32>(m, p.panels, p.tokens);
      if (type == Encoding::f16) stream_floats<Encoding::f16>(m, p.panels, p.tokens);
      if (type == Encoding::bf16) stream_floats<Encoding::bf16>(m, p.panels, p.tokens);
      continue;
    }
    for (int64_t panel = 0; panel < p.panels; ++panel) {
      for (int r = 0; r < kPanelTiles; ++r, chunk += tile_bytes) {
        decode(tile, chunk, cols, reinterpret_cast<float*>(decoded[r]));
      }
      const auto* b = reinterpret_cast<const std::byte*>(decoded);
      float* sums = p.sums + panel * p.tokens * kRows;
      multiply_block<Encoding::f32, kPanelTiles>({x, kChunkCols, b, kVectorBytes, sizeof decoded[0], cols, sums, kRows},
                                                 p.tokens);
    }
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

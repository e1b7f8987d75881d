// Products in f32: for float weights, and for both halves of attention.
#pragma once

#include "backends/cpu/kernels/int8_panel.h"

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

/// One chunk of a panel, for many tokens. Their passes hide the wait for the chunk at `next`.
inline void multiply_chunk(const Product& p, FloatBlock m, const std::byte* next) {
  const TileFormat& tile = *p.format;
  const int64_t passes = ceil_div(p.tokens, int64_t{kFloatRows});
  Lookahead next_tiles[kPanelTiles] = {{next, tile.chunk_bytes, passes},
                                       {next + m.b_between, tile.chunk_bytes, passes}};
  F decoded[kPanelTiles][kChunkCols];
  if (tile.format->code.encoding != Encoding::f32) {
    for (int r = 0; r < kPanelTiles; ++r) {
      decode(tile, m.b + r * m.b_between, static_cast<int>(m.depth), reinterpret_cast<float*>(decoded[r]));
    }
    m.b = reinterpret_cast<const std::byte*>(decoded);
    m.b_between = sizeof decoded[0];
  }
  for (int64_t t = 0; t < p.tokens; t += kFloatRows, m.a += kFloatRows * m.a_stride, m.c += kFloatRows * m.c_stride) {
    for (Lookahead& weights : next_tiles) weights.fetch_share();
    multiply_block<Encoding::f32, kPanelTiles>(m, std::min<int64_t>(kFloatRows, p.tokens - t));
  }
}

inline void multiply_float(const Product& p) {
  const TileFormat& tile = *p.format;
  const Encoding type = tile.format->code.encoding;
  const int64_t tile_bytes = tile.tile_bytes(p.cols);
  const int64_t panel_bytes = kPanelTiles * tile_bytes;
  std::memset(p.sums, 0, p.panels * p.tokens * kPanelRows * sizeof(float));
  for (int64_t index = 0; index * kChunkCols < p.cols; ++index) {
    const int cols = chunk_cols(p.cols, index * kChunkCols);
    const float* x = static_cast<const FloatChunk*>(p.x)[index * p.x_stride].values;
    const std::byte* chunks = p.weights + index * tile.chunk_bytes;
    FloatBlock m{x, kChunkCols, chunks, kVectorBytes, tile_bytes, cols, p.sums, kPanelRows};
    if (tile.format->is_dense() && p.tokens <= kRowsWithoutWidening) {
      m.b_stride = kLanes * bytes_of(type);
      m.fetch_ahead = kStreamAhead;
      if (type == Encoding::f32) stream_floats<Encoding::f32>(m, p.panels, p.tokens);
      if (type == Encoding::f16) stream_floats<Encoding::f16>(m, p.panels, p.tokens);
      if (type == Encoding::bf16) stream_floats<Encoding::bf16>(m, p.panels, p.tokens);
      continue;
    }
    // After the last chunk comes the next task, which this thread is likely to get.
    const bool last = (index + 1) * kChunkCols >= p.cols;
    const std::byte* next_chunks = last ? p.weights + p.panels * panel_bytes : chunks + tile.chunk_bytes;
    for (int64_t panel = 0; panel < p.panels; ++panel, m.b += panel_bytes, m.c += p.tokens * kPanelRows) {
      multiply_chunk(p, m, panel + 1 < p.panels ? m.b + panel_bytes : next_chunks);
    }
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

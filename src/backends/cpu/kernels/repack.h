// From the file's layout to tiles. A chunk's bytes are first transposed, so that each row has a lane; every field then
// moves with shifts and masks that are the same for all lanes, and that come straight from the format's description.
#pragma once

#include "backends/cpu/kernels/codebook.h"

namespace bitmill::cpu::BITMILL_LEVEL {

inline void repack_header(const TileFormat& tile, const SourceChunk& source, int cols, std::byte* header) {
  const Format& f = *tile.format;
  TileWriter out(header);
  for (const Field* outer : {&f.outer_scale, &f.outer_min}) {
    if (!*outer) continue;
    U bits{};
    for (int piece = 0; piece < outer->pieces; ++piece) {
      const U all = source.bits(32 * tile.stream_words[outer->stream] + outer->low.position(piece));
      bits |= (all & low_bits(outer->low.width)) << piece * outer->low.width;
    }
    out.put(bits, outer->bits());
  }
  for (const auto& [field, at] : {std::pair{&f.scale, &tile.scales}, {&f.min, &tile.mins}}) {
    for (int g = 0; *field && g < tile.groups(cols); ++g) {
      const bool is_zero_point = f.has_zero_points && field == &f.min;
      out.put(source.element(*field, at->low[g], at->high[g]), is_zero_point ? 8 : tile.scale_bits);
    }
  }
  out.flush();
}

template <int First, int Width>
BITMILL_INLINE void put_plane(const U (&quads)[kUnitQuads], TileWriter& out) {
  BITMILL_UNROLL for (int vector = 0; vector < Width; ++vector) {
    U word{};
    BITMILL_UNROLL for (int i = 0; i * Width < 8; ++i) {
      word |= (quads[vector * 8 / Width + i] >> First & low_bits(Width) * kEachByte) << i * Width;
    }
    out.put_word(word);
  }
}

template <int Bits>
void repack_codes(const TileFormat& tile, const SourceChunk& source, int cols, std::byte* units) {
  const BitRun low = tile.format->code.low, high = tile.format->code.high;
  const uint32_t flip = tile.flip * kEachByte;
  TileWriter out(units);
  for (int first = 0; first < cols / 4; first += kUnitQuads) {
    U quads[kUnitQuads];
    for (int q = 0; q < kUnitQuads; ++q) {
      U codes = source.quad(low, tile.quads.low[first + q]);
      if (high.width > 0) codes |= source.quad(high, tile.quads.high[first + q]) << low.width;
      quads[q] = codes ^ flip;
    }
    constexpr int kLow = low_plane_bits(Bits);
    put_plane<0, kLow>(quads, out);
    if constexpr (Bits > kLow) put_plane<kLow, Bits - kLow>(quads, out);
  }
}

inline void repack_units(const TileFormat& tile, const SourceChunk& source, int cols, std::byte* units) {
  const int bits = tile.code_bits;
  if (!tile.input.integer) {
    TileWriter out(units);
    for (int col = 0; col < cols; ++col) out.put(source.bits(col * bits), bits);
    return;
  }
  switch (bits) {
    case 2: return repack_codes<2>(tile, source, cols, units);
    case 3: return repack_codes<3>(tile, source, cols, units);
    case 4: return repack_codes<4>(tile, source, cols, units);
    case 5: return repack_codes<5>(tile, source, cols, units);
    case 6: return repack_codes<6>(tile, source, cols, units);
    case 8: return repack_codes<8>(tile, source, cols, units);
    default: broken_invariant("integer codes have 2 to 6 bits, or 8");
  }
}

/// A tile as it is stored, in any format.
inline void repack(const TileFormat& tile, const Matrix& rows, std::byte* out) {
  const int64_t padded = round_up(rows.cols, kUnitCols);
  for (int64_t first = 0; first < padded; first += kChunkCols, out += tile.stored_tile_bytes(kChunkCols)) {
    const SourceChunk source(tile, rows, first);
    const int cols = chunk_cols(padded, first);
    repack_header(tile, source, cols, out);
    (tile.has_codebook() ? store_indices : repack_units)(tile, source, cols, out + tile.header_bytes(cols));
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

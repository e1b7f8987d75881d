// From the file's layout to tiles. A chunk's bytes are first transposed, so that each row has a lane; every field then
// moves with shifts and masks that are the same for all lanes, and that come straight from the format's description.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace bitmill::cpu::BITMILL_LEVEL {

constexpr uint32_t low_bits(int count) { return count >= 32 ? ~0U : (1U << count) - 1; }
constexpr uint32_t kEachByte = 0x01010101U;

/// One chunk of a tile's rows, as the file has it.
class SourceChunk {
 public:
  SourceChunk(const TileFormat& tile, const Matrix& rows, int64_t first_col) {
    const int cols = chunk_cols(rows.cols, first_col);
    if (rows.rows < kLanes || cols < kChunkCols) std::memset(words_, 0, sizeof words_);
    for (int s = 0; s < kMaxStreams && tile.format->block_bytes[s] > 0; ++s) {
      const int64_t stride = rows.row_bytes(s);
      const int64_t bytes = tile.format->row_bytes(s, cols);
      const int64_t offset = tile.format->row_bytes(s, first_col);
      for (int lane = 0; lane < rows.rows; ++lane) {
        const std::byte* from = rows.streams[s] + lane * stride + offset;
        uint32_t* to = &words_[tile.stream_words[s]][lane];
        for (int64_t line = 0; line < bytes; line += kCacheLine) prefetch(from, kLanes * stride + line);
        int64_t byte = 0;
        BITMILL_PRAGMA(GCC unroll 4)
        for (; byte + 4 <= bytes; byte += 4, to += kLanes) *to = load<uint32_t>(from + byte);
        if (byte < bytes) std::memcpy(to, from + byte, bytes - byte);
      }
    }
  }

  /// The 32 bits from a position on.
  [[nodiscard]] BITMILL_INLINE U bits(unsigned position) const {
    const U low = load<U>(words_[position / 32]);
    const unsigned shift = position % 32;
    return shift == 0 ? low : low >> shift | load<U>(words_[position / 32 + 1]) << (32 - shift);
  }

  [[nodiscard]] BITMILL_INLINE U element(const Field& field, int low, int high) const {
    const U value = bits(low) & low_bits(field.low.width);
    return field.high.width == 0 ? value : value | (bits(high) & low_bits(field.high.width)) << field.low.width;
  }

  /// A run's bits of four consecutive codes, one in each byte.
  [[nodiscard]] BITMILL_INLINE U quad(const BitRun& run, int position) const {
    const U all = bits(position);
    const uint32_t mask = low_bits(run.width);
    if (run.strides[0] == 8 && run.strides[1] == 16) return all & mask * kEachByte;
    const U pairs = (all & 0xFFFFU) | all >> run.strides[1] << 16;
    return (pairs & mask * 0x10001U) | (pairs >> run.strides[0] & mask * 0x10001U) << 8;
  }

 private:
  alignas(kVectorBytes) uint32_t words_[kMaxChunkWords][kLanes];
};

/// Appends a number for each row. Those under 8 bits are packed into the lanes.
class TileWriter {
 public:
  explicit TileWriter(std::byte* out) : out_(out) {}

  BITMILL_INLINE void put(U value, int bits) {
    if (bits < 8) {
      pending_ |= value << used_;
      used_ += bits;
      if (used_ < 32) return;
      used_ -= 32;
      put_word(pending_);
      pending_ = value >> (bits - used_);
    } else if (bits == 32) {
      put_word(value);
    } else {
      bits == 16 ? store_16(out_, value) : store_8(out_, value);
      out_ += kLanes * bits / 8;
    }
  }

  BITMILL_INLINE void put_word(U word) {
    store(out_, word);
    out_ += kVectorBytes;
  }

  BITMILL_INLINE void flush() {
    if (used_ > 0) put_word(pending_);
    pending_ = U{};
    used_ = 0;
  }

 private:
  std::byte* out_;
  U pending_{};
  int used_ = 0;
};

inline void repack_header(const TileFormat& tile, const SourceChunk& source, int cols, std::byte* header) {
  const Format& f = *tile.format;
  TileWriter out(header);
  for (const Field* outer : {&f.outer_scale, &f.outer_min}) {
    if (*outer) out.put(source.bits(32 * tile.stream_words[outer->stream] + outer->low.offset), outer->bits());
  }
  for (const auto& [field, at] : {std::pair{&f.scale, &tile.scales}, {&f.min, &tile.mins}}) {
    for (int g = 0; *field && g < tile.groups(cols); ++g) {
      out.put(source.element(*field, at->low[g], at->high[g]), field->bits());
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

inline void repack(const TileFormat& tile, const Matrix& rows, std::byte* out) {
  const int64_t padded = round_up(rows.cols, kUnitCols);
  for (int64_t first = 0; first < padded; first += kChunkCols, out += tile.chunk_bytes) {
    const SourceChunk source(tile, rows, first);
    const int cols = chunk_cols(padded, first);
    repack_header(tile, source, cols, out);
    repack_units(tile, source, cols, out + tile.header_bytes(cols));
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

// Tiles of formats with a codebook. A stored chunk is the usual header and then, as words of each lane:
//
//   the low bytes of its indices, four to a word
//   their high bits, if they have any
//   its signs, a word for each unit. Bit j of each nibble belongs to the unit's j-th word, so one shift places them
//
// Expanding it takes a gather for each index, and gives the chunk that a format with 4-bit table codes would have.
#pragma once

#include "backends/cpu/kernels/chunk_bits.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// Eight signs, to the lowest bits of the nibbles in which a unit's word has their weights.
inline U spread_signs(const Field& sign, U bits) {
  if (sign.bits() == 7) {
    U parity = bits ^ bits >> 4;
    parity ^= parity >> 2;
    bits |= ((parity ^ parity >> 1) & 1U) << 7;
  }
  constexpr uint32_t kToBytes = 0x00204081U;  // a product with it sends four adjacent bits to four bytes
  return ((bits & 0xFU) * kToBytes & kEachByte) | ((bits >> 4) * kToBytes & kEachByte) << 4;
}

inline void store_indices(const TileFormat& tile, const SourceChunk& source, int cols, std::byte* words) {
  const Format& f = *tile.format;
  const TileFormat::Indices& layout = tile.indices;
  const auto signs = [&](int column) { return source.element(f.sign, tile.signs.low[column / f.sign_group], 0); };
  const int count = cols / layout.width;
  U indices[kChunkCols / 4];
  for (int i = 0; i < count; ++i) {
    indices[i] = source.element(f.code, tile.quads.low[i], tile.quads.high[i]);
    if (f.sign && !layout.has_signs) indices[i] |= signs(i * layout.width) << f.code.bits();
  }
  TileWriter out(words);
  for (int i = 0; i < count; i += 4) {
    U word{};
    for (int byte = 0; byte < 4; ++byte) word |= (indices[i + byte] & 0xFFU) << 8 * byte;
    out.put_word(word);
  }
  for (int i = 0; layout.high_bits > 0 && i < count; ++i) out.put(indices[i] >> 8, layout.high_bits);
  for (int first = 0; layout.has_signs && first < cols; first += kUnitCols) {
    U word{};
    for (int j = 0; j < 4; ++j) word |= spread_signs(f.sign, signs(first + 8 * j)) << j;
    out.put_word(word);
  }
}

/// Looks up the entries of a stored chunk. Its indices are first widened in memory, from where a level that has no
/// quick gather loads them one by one.
template <int Width>
class ChunkEntries {
 public:
  BITMILL_INLINE ChunkEntries(const TileFormat::Indices& layout, const std::byte* words, int cols)
      : entries_(layout.entries), has_signs_(layout.has_signs) {
    const int count = cols / Width;
    const int bits = layout.high_bits;
    const uint32_t high_mask = low_bits(bits) << 8;
    const std::byte* high_words = words + count / 4 * kVectorBytes;
    signs_ = high_words + count * bits / 32 * kVectorBytes;
    for (int first = 0; first < count; first += 4) {
      const U low = load<U>(words + first / 4 * kVectorBytes);
      BITMILL_UNROLL for (int i = 0; i < 4; ++i) indices_[first + i] = low >> 8 * i & 0xFFU;
    }
    for (int first = 0; bits > 0 && first < count; first += 4) {
      const std::byte* word = high_words + first * bits / 32 * kVectorBytes;
      const int shift = first * bits % 32;
      U high = load<U>(word) >> shift;
      if (shift + 4 * bits > 32) high |= load<U>(word + kVectorBytes) << (32 - shift);
      high <<= 8;
      BITMILL_UNROLL for (int i = 0; i < 4; ++i, high >>= bits) indices_[first + i] |= high & high_mask;
    }
  }

  /// Word j of a unit.
  [[nodiscard]] BITMILL_INLINE U word(int unit, int j) const {
    const U* indices = indices_ + (4 * unit + j) * 8 / Width;
    U digits = gather(entries_, indices[0]);
    if constexpr (Width == 4) digits |= gather(entries_, indices[1]) << 4;
    return has_signs_ ? digits | (load<U>(signs_ + unit * kVectorBytes) << (3 - j) & 0x88888888U) : digits;
  }

  /// The same as two quads of table codes.
  BITMILL_INLINE void nibbles(int unit, int j, U* quads) const {
    const U both = word(unit, j);
    quads[0] = both & 0xFU * kEachByte;
    quads[1] = both >> 4 & 0xFU * kEachByte;
  }

 private:
  U indices_[kChunkCols / Width];
  const uint32_t* entries_;
  const std::byte* signs_;
  bool has_signs_;
};

template <int Width>
void expand_units(const TileFormat::Indices& layout, const std::byte* words, int cols, std::byte* units) {
  const ChunkEntries<Width> entries(layout, words, cols);
  for (int unit = 0; unit < cols / kUnitCols; ++unit) {
    BITMILL_UNROLL for (int j = 0; j < 4; ++j) store(units + (4 * unit + j) * kVectorBytes, entries.word(unit, j));
  }
}

inline void expand(const TileFormat& tile, const std::byte* stored, int64_t padded_cols, std::byte* out) {
  for (int64_t first = 0; first < padded_cols; first += kChunkCols, out += tile.chunk_bytes) {
    const int cols = chunk_cols(padded_cols, first);
    const int header = tile.header_bytes(cols);
    const int bytes = tile.stored_chunk_bytes(cols);
    for (int line = 0; line < bytes; line += kCacheLine) prefetch_soon(stored, 2 * bytes + line);
    std::memcpy(out, stored, header);
    (tile.indices.width == 4 ? expand_units<4> : expand_units<8>)(tile.indices, stored + header, cols, out + header);
    stored += bytes;
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

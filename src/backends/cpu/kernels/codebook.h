// Tiles of formats with a codebook. A stored chunk is the usual header and then, as words of each lane:
//
//   the low bytes of its indices, four to a word, in the order 0, 2, 1, 3
//   their high bits, if they have any: the even indices' run through the words' low halves, the odd ones' the high
//   its signs, a word for each unit. Bit j of each nibble belongs to the unit's j-th word, so one shift places them
//
// So a few shifts and masks give a pair of indices, one in each half of a word.
// Expanding a chunk takes a lookup for each index, and gives the chunk that a format with 4-bit table codes would have.
#pragma once

#include "backends/cpu/kernels/chunk_bits.h"

namespace bitmill::cpu::BITMILL_LEVEL {

constexpr uint32_t kEachHalf = 0x00010001U;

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
  const auto pair = [&](int i, int shift, int bits) {
    return (indices[i] >> shift & low_bits(bits)) | (indices[i + 1] >> shift & low_bits(bits)) << 16;
  };
  for (int i = 0; i < count; i += 4) out.put_word(pair(i, 0, 8) | pair(i + 2, 0, 8) << 8);
  for (int first = 0; first < count / 2 * layout.high_bits; first += 16) {
    U high{};
    for (int bit = first; bit < first + 16; ++bit) {
      high |= pair(bit / layout.high_bits * 2, 8 + bit % layout.high_bits, 1) << (bit - first);
    }
    out.put_word(high);
  }
  for (int first = 0; layout.has_signs && first < cols; first += kUnitCols) {
    U word{};
    for (int j = 0; j < 4; ++j) word |= spread_signs(f.sign, signs(first + 8 * j)) << j;
    out.put_word(word);
  }
}

/// A stored chunk's indices, in pairs. Only a chunk whose indices are bytes can be short.
template <int Width, int HighBits>
[[gnu::noinline]] void widen_indices(const std::byte* words, int cols, U* pairs) {
  const std::byte* high_words = words + kChunkCols / Width / 4 * kVectorBytes;
  BITMILL_PRAGMA(GCC unroll 32)
  for (int i = 0; i < kChunkCols / Width / 2; ++i) {
    if (HighBits == 0 && 2 * i * Width >= cols) return;
    U pair = load<U>(words + i / 2 * kVectorBytes) >> 8 * (i % 2) & 0xFFU * kEachHalf;
    if constexpr (HighBits > 0) {
      const std::byte* word = high_words + i * HighBits / 16 * kVectorBytes;
      const int shift = i * HighBits % 16, here = std::min(HighBits, 16 - shift);
      const U high = load<U>(word);
      pair |= (shift > 8 ? high >> (shift - 8) : high << (8 - shift)) & (low_bits(here) << 8) * kEachHalf;
      if (here < HighBits) pair |= (load<U>(word + kVectorBytes) & low_bits(HighBits - here) * kEachHalf) << (8 + here);
    }
    pairs[i] = pair;
  }
}

/// Looks up the entries of a stored chunk. Its indices are first widened in memory, from where a level that has no
/// quick gather loads them lane by lane. `Short` is the number of short entries, or 0 to gather the others.
template <int Width, int Short>
class ChunkEntries {
 public:
  BITMILL_INLINE ChunkEntries(const TileFormat::Indices& layout, const std::byte* words, int cols)
      : entries_(layout.entries),
        short_entries_(layout.short_entries),
        signs_(layout.has_signs ? words + cols / Width * (8 + layout.high_bits) / 32 * kVectorBytes : nullptr) {
    static constexpr std::array kWiden{widen_indices<Width, 0>, widen_indices<Width, 1>, widen_indices<Width, 2>,
                                       widen_indices<Width, 3>, widen_indices<Width, 4>, widen_indices<Width, 5>};
    kWiden[layout.high_bits](words, cols, pairs_);
  }

  /// Words j and j + 1 of a unit, for an even j.
  BITMILL_INLINE void words(int unit, int j, U* out) const {
    if constexpr (Short > 0 && Width == 8) {
      const U both = look_up_halves<Short>(short_entries_, pairs_[2 * unit + j / 2]);
      out[0] = ((both & 0xFFFFU) | both >> 2 << 16) & 0x33333333U;
      out[1] = (both >> 16 | (both >> 2 & 0xFFFF0000U)) & 0x33333333U;
    } else if constexpr (Short > 0) {
      BITMILL_UNROLL for (int i = 0; i < 2; ++i) {
        // The first entry's high nibbles change places with the second's low ones.
        const U both = look_up_halves<Short>(short_entries_, pairs_[4 * unit + j + i]);
        const U moved = (both ^ both >> 12) & 0xF0F0U;
        out[i] = both ^ moved ^ moved << 12;
      }
    } else if constexpr (Width == 8) {
      gather(entries_, pairs_[2 * unit + j / 2], out);
    } else {
      BITMILL_UNROLL for (int i = 0; i < 2; ++i) {
        U digits[2];
        gather(entries_, pairs_[4 * unit + j + i], digits);
        out[i] = digits[0] | digits[1] << 4;
      }
    }
    if (signs_ == nullptr) return;
    const U signs = load<U>(signs_ + unit * kVectorBytes);
    BITMILL_UNROLL for (int i = 0; i < 2; ++i) out[i] |= signs << (3 - j - i) & 0x88888888U;
  }

  /// The same as four quads of table codes.
  BITMILL_INLINE void nibbles(int unit, int j, U* quads) const {
    U both[2];
    words(unit, j, both);
    BITMILL_UNROLL for (int q = 0; q < 4; ++q) quads[q] = both[q / 2] >> 4 * (q % 2) & 0xFU * kEachByte;
  }

 private:
  U pairs_[kChunkCols / Width / 2];
  const uint32_t* entries_;
  const uint16_t* short_entries_;
  const std::byte* signs_;
};

/// Calls `body` with the `std::type_identity` of the format's `ChunkEntries`.
template <int Width, class Body>
BITMILL_INLINE void with_entries(const TileFormat::Indices& layout, const Body& body) {
  if (!kLooksUpHalves || layout.short_entries == nullptr) return body(std::type_identity<ChunkEntries<Width, 0>>());
  if constexpr (kLooksUpHalves) {
    if (layout.high_bits == 0) return body(std::type_identity<ChunkEntries<Width, 256>>());
    if (layout.high_bits == 1) return body(std::type_identity<ChunkEntries<Width, 512>>());
    body(std::type_identity<ChunkEntries<Width, 1024>>());
  }
}

template <class Entries>
void expand_units(const TileFormat::Indices& layout, const std::byte* words, int cols, std::byte* units) {
  const Entries entries(layout, words, cols);
  for (int unit = 0; unit < cols / kUnitCols; ++unit) {
    BITMILL_UNROLL for (int j = 0; j < 4; j += 2) {
      U both[2];
      entries.words(unit, j, both);
      BITMILL_UNROLL for (int i = 0; i < 2; ++i) store(units + (4 * unit + j + i) * kVectorBytes, both[i]);
    }
  }
}

inline void expand(const TileFormat& tile, const std::byte* stored, int64_t padded_cols, std::byte* out) {
  for (int64_t first = 0; first < padded_cols; first += kChunkCols, out += tile.chunk_bytes) {
    const int cols = chunk_cols(padded_cols, first);
    const int header = tile.header_bytes(cols);
    const int bytes = tile.stored_chunk_bytes(cols);
    for (int line = 0; line < bytes; line += kCacheLine) prefetch_soon(stored, 2 * bytes + line);
    std::memcpy(out, stored, header);
    const auto with = [&]<class Entries>(std::type_identity<Entries>) {
      expand_units<Entries>(tile.indices, stored + header, cols, out + header);
    };
    tile.indices.width == 4 ? with_entries<4>(tile.indices, with) : with_entries<8>(tile.indices, with);
    stored += bytes;
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

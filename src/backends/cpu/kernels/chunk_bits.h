// Reads the bits of a file's chunk, and writes those of a tile's, for all of a tile's rows at once.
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

}  // namespace bitmill::cpu::BITMILL_LEVEL

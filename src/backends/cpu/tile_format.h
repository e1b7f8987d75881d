// How a weight format is laid out for the CPU kernels, derived from its description.
//
// A tile holds as many rows as a vector has 32-bit lanes, one row to a lane, so that no kernel ever sums across lanes.
// It is a sequence of chunks of 256 columns, of which the last may be short. A chunk is a header and then units:
//
//   header  outer scale, outer min, each group's scale, each group's min: those that the format has, in its own
//           encodings. Numbers of 8 bits or more are arrays over the rows; narrower ones are packed into each lane.
//   unit    32 columns. Integer codes go four columns to a lane, one in each byte: a quad, which is what a dot-product
//           instruction takes. Narrow codes are split into a low and a high plane, and each vector of a plane holds
//           as many quads as fit in its bytes. Float codes are one array over the rows for each column.
//
// A codebook's entries become 4-bit table codes, so the same kernels serve them. Its tiles are stored with indices in
// place of units, and a task with several tokens expands them just before it multiplies: see kernels/codebook.h.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "quant/format.h"

namespace bitmill::cpu {

constexpr int kChunkCols = 256;
constexpr int kUnitCols = 32;
constexpr int kUnitQuads = kUnitCols / 4;
constexpr int kMaxGroups = 16;  // in a chunk

/// The low plane takes the largest power of two of a code's bits, and the high plane the rest.
constexpr int low_plane_bits(int bits) { return bits >= 8 ? 8 : bits >= 4 ? 4 : 2; }

/// What the layout needs to know about an instruction set.
struct VectorShape {
  int lanes = 0;
  bool signed_full_bytes = false;  // its dot product wants weights that use all 8 bits to be signed
};

/// How activations are quantized for a format. Formats that agree in this can share them.
struct InputLayout {
  bool integer = false;  // otherwise they stay f32
  int group = 0;
  int bias = 0;  // the byte that the dot product sees, less this, is the code

  bool operator==(const InputLayout&) const = default;
};

struct TileFormat {
  TileFormat(const Format& described, VectorShape shape);

  const Format* format;
  int lanes;
  InputLayout input;
  int code_bits;
  int byte_bits;     // bounds the bytes that the dot product sees: `code_bits`, but for a table
  uint8_t flip = 0;  // the bits of a code that are inverted in the tile
  bool signed_bytes = false;
  bool has_table;
  std::array<uint8_t, 16> table{};
  int scale_bits;  // in a header

  /// How a codebook's indices are stored. A sign that serves a whole vector counts as the top bit of its index.
  struct Indices {
    int width = 0;      // weights for each; 0 without a codebook
    int high_bits = 0;  // above the low eight: at most 5
    bool has_signs = false;
    const uint32_t* entries = nullptr;  // as a word of a unit holds them
    /// Of a codebook with few entries, the same with the word's high half in the free bits of its low one.
    const uint16_t* short_entries = nullptr;

    [[nodiscard]] int words(int cols) const {
      return cols / width * (8 + high_bits) / 32 + (has_signs ? cols / 32 : 0);
    }
  };
  Indices indices;

  /// Where a field's elements lie in one chunk of a row of the file, in bits, with its streams placed end to end.
  template <int Count>
  struct Positions {
    std::array<uint16_t, Count> low{};
    std::array<uint16_t, Count> high{};
  };
  std::array<int, kMaxStreams> stream_words{};  // the first 32-bit word of each stream
  Positions<kChunkCols / 4> quads;              // or a codebook's indices
  Positions<kChunkCols / 8> signs;
  Positions<kMaxGroups> scales;
  Positions<kMaxGroups> mins;

  int outer_bytes;  // of a header
  int unit_bytes;
  int chunk_bytes;

  // `cols` is a multiple of `kUnitCols`: short rows are padded with zeros.
  [[nodiscard]] int groups(int cols) const { return format->is_dense() ? 0 : cols >> group_shift_; }
  [[nodiscard]] int header_bytes(int cols) const {
    const int bits = groups(cols) * group_bits_;
    return outer_bytes + lanes * (packed_scales_ ? (bits + 31) / 32 * 4 : bits / 8);
  }
  [[nodiscard]] int64_t tile_bytes(int64_t cols) const {
    const int rest = static_cast<int>(cols % kChunkCols);
    return cols / kChunkCols * chunk_bytes + (rest == 0 ? 0 : header_bytes(rest) + rest / kUnitCols * unit_bytes);
  }
  [[nodiscard]] bool has_codebook() const { return indices.width > 0; }
  [[nodiscard]] int stored_chunk_bytes(int cols) const { return header_bytes(cols) + 4 * lanes * indices.words(cols); }
  [[nodiscard]] int64_t stored_tile_bytes(int64_t cols) const {
    if (!has_codebook()) return tile_bytes(cols);
    const int rest = static_cast<int>(cols % kChunkCols);
    return cols / kChunkCols * stored_chunk_bytes(kChunkCols) + (rest == 0 ? 0 : stored_chunk_bytes(rest));
  }

 private:
  int group_shift_;
  int group_bits_;  // its scale and min
  bool packed_scales_;
};

/// The width of the chunk that starts at `first`.
constexpr int chunk_cols(int64_t cols, int64_t first) {
  return static_cast<int>(std::min<int64_t>(kChunkCols, cols - first));
}

/// Room for one chunk of one row of the file, whatever the format.
constexpr int kMaxChunkWords = kChunkCols + 2;

}  // namespace bitmill::cpu

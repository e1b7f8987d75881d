// The layout of prepared weights: tiles of 16 rows by 64, 128 or 256 columns, row of tiles after row of tiles.
//
// A tile holds the file's bits, moved so that a warp reads them with a few wide loads and no shuffles. Lane 4 g + t
// owns rows g and g + 8 (its two "halves") over one quarter of the columns (its "span", the t-th). A matrix product
// does not care in which order it sums, so the activations are permuted to suit. What that buys is that a lane meets
// only the few scales of its own span, where the natural order would have it decode every scale of both rows.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "quant/format.h"

namespace bitmill::gpu {

constexpr int kTileRows = 16;

/// Some bits of each of a lane's codes, as whole words. A format of 3, 5 or 6 bits has two planes. With a codebook
/// there is at most one, of the weights' signs, with those that the file only implies written out.
struct Plane {
  int first_bit = 0;  // of the code
  BitRun run;         // where in the lane's words the element `2 * column + half` lies
  int words = 0;      // for each lane
  int offset = 0;     // in the tile

  /// Lanes take turns every so many words, so that a warp's load is contiguous.
  [[nodiscard]] int vector_words() const { return words < 4 ? words : 4; }
};

/// A lane's scales, or its indices into a codebook, as a little bit stream. It is stored once for the `share` adjacent
/// lanes that have the same.
struct Record {
  struct Entry {
    const Field* field;
    int half;
    int column;  // the first of the span that it applies to
    int bit;
  };
  /// The stream is cut into pieces of 16, 8, 4, 2 and 1 bytes, each an array over the lanes.
  struct Piece {
    int first_byte;
    int bytes;
    int offset;  // in the tile
  };

  int share = 1;
  std::vector<Entry> entries;
  std::vector<Piece> pieces;
};

/// Where gate, up and experts differ in `Matrix::scale`, each half of a tile holds its own as this field. No kernel
/// then needs to know which matrix a tile is from.
inline constexpr Field kMatrixScale{.encoding = Encoding::f32, .low = {32}};

class TileLayout {
 public:
  TileLayout() = default;
  /// Picks the widest tile of about 2 to 3 KB that pads a row of `k` weights by at most 1/32, or else the narrowest.
  TileLayout(const Format& format, int64_t k, bool has_matrix_scales = false);
  auto operator<=>(const TileLayout&) const = default;

  [[nodiscard]] const Format& format() const { return *format_; }
  [[nodiscard]] bool has_matrix_scales() const { return has_matrix_scales_; }
  [[nodiscard]] int cols() const { return cols_; }
  [[nodiscard]] int span() const { return cols_ / 4; }
  /// The columns of a span that share an element of the field.
  [[nodiscard]] int cols_of(const Field& field) const;
  /// The columns of a span that share a scale, and the number of such runs.
  [[nodiscard]] int group_cols() const { return format_->is_dense() ? span() : cols_of(format_->scale); }
  [[nodiscard]] int groups() const { return span() / group_cols(); }
  [[nodiscard]] int k_tiles(int64_t k) const { return static_cast<int>((k + cols_ - 1) / cols_); }
  [[nodiscard]] int bytes() const;
  /// Whether a word's bytes hold columns 0, 2, 1 and 3. An f16 pair then takes one mask, and no permute.
  [[nodiscard]] bool pairs_in_halves() const;

  [[nodiscard]] std::vector<Plane> planes() const;
  [[nodiscard]] std::vector<Record> records() const;

 private:
  [[nodiscard]] int plane_bits() const;
  /// Calls `visit(first, second, share)` with the fields of each record. Either may be absent.
  template <class Visit>
  void for_each_record(const Visit& visit) const;

  const Format* format_ = nullptr;
  int cols_ = 0;
  bool has_matrix_scales_ = false;
};

}  // namespace bitmill::gpu

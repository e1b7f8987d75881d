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

/// Some bits of each of a lane's codes, as whole words. A format of 3, 5 or 6 bits has two planes.
struct Plane {
  int first_bit = 0;  // of the code
  BitRun run;         // where in the lane's words the element `2 * column + half` lies
  int words = 0;      // for each lane
  int offset = 0;     // in the tile

  /// Lanes take turns every so many words, so that a warp's load is contiguous.
  [[nodiscard]] int vector_words() const { return words < 4 ? words : 4; }
};

/// A lane's scales as a little bit stream, stored once for the `share` adjacent lanes that have the same ones.
struct Record {
  struct Entry {
    const Field* field;
    int half;
    int group;  // within the span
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

class TileLayout {
 public:
  TileLayout() = default;
  /// Picks the widest tile of about 2 to 3 KB that pads a row of `k` weights by at most 1/32, or else the narrowest.
  TileLayout(const Format& format, int64_t k);
  auto operator<=>(const TileLayout&) const = default;

  [[nodiscard]] const Format& format() const { return *format_; }
  [[nodiscard]] int cols() const { return cols_; }
  [[nodiscard]] int span() const { return cols_ / 4; }
  /// The columns of a span that share a scale, and the number of such runs.
  [[nodiscard]] int group_cols() const;
  [[nodiscard]] int groups() const { return span() / group_cols(); }
  [[nodiscard]] int k_tiles(int64_t k) const { return static_cast<int>((k + cols_ - 1) / cols_); }
  [[nodiscard]] int bytes() const;

  /// Whether the codes become unsigned bytes b, standing for `(b - code_bias()) * unit`, or are floats.
  [[nodiscard]] bool has_byte_codes() const;
  [[nodiscard]] int code_bias() const;

  [[nodiscard]] std::vector<Plane> planes() const;
  /// Those of the groups, then the outer ones.
  [[nodiscard]] std::vector<Record> records() const;

 private:
  const Format* format_ = nullptr;
  int cols_ = 0;
};

}  // namespace bitmill::gpu

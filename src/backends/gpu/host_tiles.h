// Multiplies the GPU's tiles by one row on the CPU, so that experts in host memory need no second copy in another
// layout. A tile suits SIMD as it lies: each of a warp's 32 lanes becomes a lane of a few vectors. The arithmetic is
// f32.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gpu/kernels/tiles/layout.h"

namespace bitmill::gpu {

class HostTiles {
 public:
  /// Codes of up to eight bits with a scale, and no codebook.
  static bool supports(const TileLayout& layout);
  /// Of the vectors that this processor has, in floats, widest first.
  static std::vector<int> widths();

  HostTiles(const TileLayout& layout, int64_t cols, int width = widths()[0]);

  /// Memory for a row of x as `multiply` reads it.
  struct alignas(64) Line {
    std::array<float, 16> values;
  };
  void spread(std::span<const float> x, std::vector<Line>& to) const;

  /// The 16 sums of a row of tiles, without `Matrix::scale`.
  void multiply(const std::byte* tiles, const Line* x, float* sums) const {
    kernel_(*this, tiles, reinterpret_cast<const float*>(x), sums);
  }

 private:
  template <class Simd>
  friend class HostTileKernel;

  /// Where a lane's number is, among the words of its planes and then of its records.
  struct Bits {
    int word = 0;
    int shift = 0;
  };
  /// A part of a tile that has an item for every `share` lanes.
  struct Array {
    int offset, item_bytes, share;
    int byte;  // where it goes among a lane's words
  };
  struct Number {
    const Field* field = nullptr;
    Bits bits;
    int table = -1;  // where its values start in `tables_`, unless arithmetic gives them
  };
  /// The columns of a half that share a scale, as indices into `numbers_`; negative for one that the format lacks.
  struct Group {
    int scale, min, outer_scale, outer_min, matrix_scale;
  };

  /// Returns the words of a lane's planes.
  int place_codes();
  int add_table(const Field& field);
  [[nodiscard]] int number_of(const Field& field, int half, int column) const;

  TileLayout layout_;
  int64_t cols_;
  int width_;
  int tile_bytes_;
  std::vector<Plane> planes_;
  std::vector<Record> records_;
  int low_bits_;     // of the first plane
  int group_quads_;  // a quad is four adjacent columns of a span
  int quad_lines_;   // of the processor's cache, in a tile
  std::vector<Array> arrays_;
  std::vector<Bits> quads_;               // of their first columns: [quad][half][plane]
  std::array<int, 4> quad_shifts_{};      // of each column from the first
  std::array<uint32_t, 2> byte_masks_{};  // of each plane
  std::vector<Number> numbers_;           // for each entry of each record
  std::vector<Group> groups_;             // [group][half]
  std::vector<float> tables_;
  int code_table_ = -1;
  float code_bias_ = 0;
  void (*kernel_)(const HostTiles&, const std::byte*, const float*, float*) = nullptr;
};

}  // namespace bitmill::gpu

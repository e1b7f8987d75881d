// One format's encoder, for one thread's share of a matrix.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "quant/levels.h"
#include "quant/matrix.h"

namespace bitmill {

using Streams = std::array<std::byte*, kMaxStreams>;

/// A format as the vector code needs it. That code builds a block in 32-bit words, one stream after another.
struct BlockPlan {
  struct Place {
    uint16_t low;  // the first bit of each run, counted over those words
    uint16_t high;
  };
  struct Part {
    Levels levels;
    int low_width;
    int high_width;
    std::vector<Place> places;  // of each element
  };
  /// What the format lets a group's offset be.
  enum class Offset { none, negative, any };

  static constexpr int kMaxBlock = 256;
  static constexpr int kMaxGroups = 16;
  static constexpr int kMaxWords = 72;

  explicit BlockPlan(const Format& described);

  const Format& format;
  std::array<int, kMaxStreams + 1> first_word;
  Part code, scale, min, outer_scale, outer_min;
  Offset offset;
  bool negative_scale;
  int starts = 5;        // of the search, on each side of the line that spans a group's range exactly
  int polish_steps = 2;  // further steps from the best start
};

/// `count` whole blocks of floats, back to back.
struct BlockRun {
  const std::byte* weights;
  Encoding encoding;
  int64_t count;
  Streams out;
  std::span<const float> importance{};  // of each column, from 0 to 1; empty if there is none

  /// Null if there is none.
  [[nodiscard]] const float* importance_of(int64_t block, const Format& format) const {
    return importance.empty() ? nullptr : &importance[block * format.block % importance.size()];
  }
};

/// False if a weight is not finite, or too large for the format. All of these write the same bytes.
using EncodeBlocks = bool (*)(const BlockPlan& plan, const BlockRun& run);
bool encode_blocks_plain(const BlockPlan& plan, const BlockRun& run);
EncodeBlocks fastest_block_encoder();
/// For a format with a codebook.
bool encode_vectors(const BlockPlan& plan, const BlockRun& run);

/// Throws `invalid_argument` for a format that is only read.
void require_writable(const Format& format);

/// Throws `invalid_argument` if a tensor, which is not all zero, would vanish in the format's f16 numbers. For outputs
/// that have no tensor scale.
/// `read` gets the rows that it has finished with, if it has to look at many.
void require_large_enough(std::span<const Matrix> parts, const Format& format,
                          const std::function<void(const Matrix&)>& read = {});

class WeightEncoder {
 public:
  explicit WeightEncoder(const Format& format, EncodeBlocks blocks = fastest_block_encoder());

  /// Fills `out` with the rows of `source`, which may be in any format. Throws `invalid_argument` at a weight that
  /// cannot be stored; the message counts rows from `first_row`. With `importance`, a column's error counts in
  /// proportion to its value there. Safe from any thread.
  void encode(const Matrix& source, const Streams& out, int64_t first_row = 0,
              std::span<const float> importance = {}) const;

 private:
  BlockPlan plan_;
  EncodeBlocks blocks_;
};

}  // namespace bitmill

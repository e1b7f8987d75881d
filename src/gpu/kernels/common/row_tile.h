// Rows of bytes, laid out so that ldmatrix and wgmma read eight of them without a bank conflict.
#pragma once

#include "gpu/lang/fragment.h"

namespace bitmill::gpu {

class RowTile {
 public:
  static constexpr int kUnitBytes = 16;   // what a thread copies at once, and a row of an 8x8 block
  static constexpr int kLineBytes = 128;  // all the banks once
  static constexpr int kLineUnits = kLineBytes / kUnitBytes;
  static constexpr int kGroupRows = 8;
  static constexpr int kBlockBytes = kGroupRows * kLineBytes;  // one line of each row of a swizzled group

  /// One row after another, each followed by a spare unit. `row_bytes` is an even number of units.
  static RowTile padded(Bytes start, int row_bytes) { return {start, row_bytes, false}; }
  static constexpr int padded_pitch(int row_bytes) { return row_bytes + kUnitBytes; }

  /// With no gaps, so that one bulk copy moves any number of groups of eight rows. A group is the first line of each
  /// row, then the second, and so on; within a line, row r has its unit u at place u ^ r, as a `SwizzledTile` wants it.
  /// What is left after the whole lines goes unit by unit.
  static RowTile swizzled(Bytes start, int row_bytes) { return {start, row_bytes, true}; }

  [[nodiscard]] Bytes start() const { return start_; }
  [[nodiscard]] int group_bytes() const { return kGroupRows * (swizzled_ ? row_bytes_ : padded_pitch(row_bytes_)); }
  /// The rows from a multiple of eight on.
  [[nodiscard]] RowTile from(U32 row) const {
    return {start_ + row / kGroupRows * group_bytes(), row_bytes_, swizzled_};
  }

  [[nodiscard]] Bytes at(U32 row, U32 byte) const;
  /// The same in fewer instructions, for byte `first + more`. The two share no bit, and `more` is less than a line.
  [[nodiscard]] Bytes at(U32 row, int first, U32 more) const;
  /// Of 16-bit elements, from a column that is a multiple of 16.
  [[nodiscard]] TileAddress tile(int column) const {
    return [*this, column](U32 line, U32 more) { return at(line, 2 * column, more * 2); };
  }

 private:
  RowTile(Bytes start, int row_bytes, bool swizzled) : start_(start), row_bytes_(row_bytes), swizzled_(swizzled) {}

  Bytes start_;
  int row_bytes_;
  bool swizzled_;
};

}  // namespace bitmill::gpu

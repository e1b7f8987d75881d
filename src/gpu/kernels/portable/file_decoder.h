// Decodes weights of any format from their file layout. A thread's share of a block is a unit: all the weights in a few
// adjacent bytes of codes. Consecutive units lie side by side, so a warp's loads cover whole cache lines.
#pragma once

#include <array>
#include <compare>

#include "gpu/kernels/portable/file_bits.h"
#include "quant/matrix.h"

namespace bitmill::gpu {

/// Where a row starts in each stream.
using FileRow = std::array<Bytes, kMaxStreams>;

/// What a kernel bakes in about a matrix. Part of a problem.
struct FileLayout {
  const Format* format = nullptr;
  int64_t cols = 0;
  int block = 0;                             // the format's, except that a dense row is cut into blocks of one unit
  std::array<int, kMaxStreams> alignment{};  // of every block
  uint32_t unit_digits = 0;                  // those of a weight's index in its block that differ within a unit

  FileLayout() = default;
  explicit FileLayout(const Matrix& matrix);
  auto operator<=>(const FileLayout&) const = default;

  [[nodiscard]] int block_bytes(int stream) const { return static_cast<int>(format->row_bytes(stream, block)); }
  [[nodiscard]] int unit_weights() const { return 1 << std::popcount(unit_digits); }
  [[nodiscard]] int units_per_block() const { return block / unit_weights(); }
  [[nodiscard]] int64_t units() const { return cols / unit_weights(); }
  /// About how many registers a unit takes between its loads and its decoding.
  [[nodiscard]] int unit_registers() const;

  /// The columns of a unit's weights, from its first. They rise, in aligned runs of at least four or the whole unit.
  [[nodiscard]] std::vector<int> unit_columns() const;
  /// The column in its block at which one of the block's units starts.
  [[nodiscard]] U32 first_column(U32 unit) const;
};

/// A unit's code, scale, min, outer scale and outer min, from a block's bytes in each stream.
std::vector<LoadedField> load_fields(const FileLayout& layout, std::vector<BlockBytes>& streams, U32 unit);
enum FieldIndex { kCode, kScale, kMin, kOuterScale, kOuterMin };

/// A unit in registers. Making it loads, and using it only computes.
class LoadedUnit {
 public:
  LoadedUnit(const FileLayout& layout, const FileRow& row, U32 block, U32 unit);

  /// `total` plus the unit's weights times `x`, which has a value for each of `unit_columns`. Without `Matrix::scale`.
  [[nodiscard]] F32 add_product(const Vals<float>& x, F32 total) const;

 private:
  const Format* format_;
  std::vector<int> columns_;
  std::vector<LoadedField> fields_;
};

}  // namespace bitmill::gpu

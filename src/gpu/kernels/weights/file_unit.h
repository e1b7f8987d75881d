// Weights of any format in their file layout, for hot loops. A thread's share of a block is a unit: all the weights in
// a few adjacent bytes of codes. Consecutive units lie side by side, so a warp's loads cover whole cache lines.
#pragma once

#include <array>
#include <compare>

#include "gpu/kernels/common/tensor_ref.h"
#include "gpu/kernels/weights/decoder.h"
#include "quant/matrix.h"

namespace bitmill::gpu {

/// Where a row starts in each stream.
using RowStreams = std::array<Bytes, kMaxStreams>;

/// What a kernel bakes in about a matrix. Part of a problem.
struct FileLayout {
  const Format* format = nullptr;
  int64_t cols = 0;
  int block = 0;                             // the format's, except that a dense row is cut into blocks of one unit
  std::array<int, kMaxStreams> alignment{};  // of every block
  uint32_t unit_digits = 0;                  // those of a weight's index in its block that differ within a unit

  FileLayout() = default;
  /// With units of about 8 bytes of codes, which suits an NVIDIA GPU.
  explicit FileLayout(const Matrix& matrix);
  /// With units of up to `weights`, whose codes are adjacent, or else their columns.
  static FileLayout by_codes(const Matrix& matrix, int weights);
  static FileLayout by_columns(const Matrix& matrix, int weights);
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

/// Where a row starts in the streams that are the arguments `name`0, `name`1 and `name`2.
RowStreams row_streams(KernelBuilder& k, const std::string& name, const FileLayout& layout, U64 row, ir::Cache cache);

/// Loads one unit of one block into registers. Its decoder takes the layout's `unit_columns`.
Decoder load_unit(const FileLayout& layout, const RowStreams& row, U32 block, U32 unit, const DecodeContext& context);

/// The values of a row of activations for a unit's columns, from its first.
Vals<float> load_unit_columns(const FileLayout& layout, const TensorRef& first);

}  // namespace bitmill::gpu

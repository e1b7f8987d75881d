// Weights in their file layout, decoded with what an Apple GPU has. It lacks a byte permutation and is slow to convert
// an integer, but widens an f16 for free. So a code is masked where it lies and read as a subnormal f16, two at a time.
// Codes that index a table look up both nibbles of a byte at once, in shared memory.
#pragma once

#include "gpu/kernels/portable/file_decoder.h"
#include "gpu/lang/builder.h"

namespace bitmill::gpu::apple {

/// A thread's unit is the codes of adjacent bytes, enough of them to pay for decoding their scales.
FileLayout streaming_layout(const Matrix& matrix);
/// A thread's unit is up to 16 adjacent columns.
FileLayout tiling_layout(const Matrix& matrix);

/// For each byte, the values of its two nibbles. The whole block fills it, if the format has a table.
Ptr<float> make_code_table(KernelBuilder& k, const Format& format);

/// Where a row starts in the streams that are the arguments `name`0, `name`1 and `name`2.
FileRow matrix_row(KernelBuilder& k, const std::string& name, const FileLayout& layout, U64 row, ir::Cache cache);

/// One unit of one row, in registers. Neither result includes `Matrix::scale`.
class Unit {
 public:
  Unit(const FileLayout& layout, const FileRow& row, U32 block, U32 unit, Ptr<float> table);

  /// For one of `unit_columns`.
  [[nodiscard]] F32 weight(int column) const;
  /// `total` plus the products with `x`, which has a value for each of `unit_columns`. Scales apply once a group.
  [[nodiscard]] F32 add_dot(F32 total, const Vals<float>& x) const;

 private:
  /// A weight of the group is `scale * unit * raw + shift`, in the terms of its code's `BiasedNumber`.
  struct Affine {
    F32 scale;
    F32 shift;
    bool has_shift;
  };

  [[nodiscard]] BiasedNumber decode(int column) const;
  void look_up(const FileLayout& layout, Ptr<float> table);
  [[nodiscard]] Affine affine(int column) const;

  const Format* format_;
  std::vector<LoadedField> fields_;
  std::map<int, BiasedNumber> codes_;  // by column
};

}  // namespace bitmill::gpu::apple

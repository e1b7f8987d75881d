// A matrix in its file layout, read an element at a time and at any column. For repacking and lookups, not hot loops.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "gpu/kernels/plan.h"
#include "gpu/kernels/weights/source.h"
#include "gpu/lang/builder.h"
#include "quant/matrix.h"

namespace bitmill::gpu {

/// The `width` bits from bit `first` of `block`. They lie in at most two bytes, or fill whole ones.
U32 load_bits(Bytes block, U32 first, int width);

class FileRow {
 public:
  static void pass(Args& args, const std::string& name, const Matrix& matrix);
  FileRow(KernelBuilder& k, const std::string& name, const Format& format, U32 row, ir::Cache cache);

  /// The bits of the element of `field` that applies to the weight in `column`. Signed codes have 128 added.
  [[nodiscard]] U32 bits(const Field& field, U32 column) const;
  /// The weights from `first_column` on, which with a codebook is a multiple of 8.
  [[nodiscard]] std::unique_ptr<BitSource> source(U32 first_column) const;

 private:
  const Format* format_;
  std::array<Bytes, kMaxStreams> streams_;
};

}  // namespace bitmill::gpu

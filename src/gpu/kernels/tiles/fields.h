// A format's numbers on the GPU, one at a time and at any index. For repacking and lookups, not for hot loops.
#pragma once

#include <array>
#include <string>

#include "gpu/kernels/plan.h"
#include "gpu/lang/builder.h"
#include "quant/matrix.h"

namespace bitmill::gpu {

/// The number that the field's bits stand for, where they start at bit `first` of `word`.
F32 field_value(const Field& field, U32 word, int first = 0);

/// A row of a matrix in its file layout.
class FileRow {
 public:
  static void pass(Args& args, const std::string& name, const Matrix& matrix);
  FileRow(KernelBuilder& k, const std::string& name, const Format& format, U32 row, ir::Cache cache);

  /// The bits of the element of `field` that applies to the weight in `column`.
  [[nodiscard]] U32 bits(const Field& field, U32 column) const;
  [[nodiscard]] F32 weight(U32 column) const;

 private:
  const Format* format_;
  std::array<Bytes, kMaxStreams> streams_;
};

}  // namespace bitmill::gpu

// A matmul's result while it is still a sum: of the ranges into which K was split, or of a token's experts. The
// kernel that adds the terms has y in its registers, so it also packs y for the next matmul.
#pragma once

#include "gpu/kernels/matmul/epilogue.h"
#include "gpu/kernels/plan.h"
#include "ops/matmul.h"

namespace bitmill::gpu {

constexpr int kRun = 4;  // the adjacent columns that a thread takes at once

/// Where a row kernel's input comes from: the tensor `x`, or the sum of `terms` rows, which it also stores in y.
/// Part of a problem.
struct RowSource {
  int cols = 0;
  TensorKind x;
  int terms = 0;
  bool mixed = false;  // each term has a weight
  Epilogue epilogue;   // if gated, a term has eight gate columns and then their eight up columns, as the tiles do

  auto operator<=>(const RowSource&) const = default;

  /// Zeros past the row's end. `inside` promises that there is none.
  [[nodiscard]] Vals<float> load(KernelBuilder& k, U32 row, U32 column, bool inside) const;
  /// Gives y what `load` returned, if that was a sum.
  void store(KernelBuilder& k, U32 row, U32 column, const Vals<float>& values) const;
};

/// A source with the arguments that it reads.
struct Rows {
  RowSource source;
  int64_t count = 0;
  Args args;

  explicit Rows(const Tensor& x);
  /// `terms` has the same number of rows for each of op.y's. The op says what becomes of their sum.
  Rows(const Tensor& terms, const Matmul& op, bool gated);
};

/// The op's mix of its pairs' finished results.
inline Rows mixed_rows(const Tensor& results, const Matmul& op) {
  return {results, {.y = op.y, .accumulate = op.accumulate, .expert_mix = op.expert_mix}, false};
}

/// In scratch, with aligned rows.
Tensor allocate_terms(int64_t rows, int64_t cols, Plan& plan);

}  // namespace bitmill::gpu

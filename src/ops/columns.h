// The ops that go along the columns of a matmul's input.
//
// With `expert_ids` [T, k] they work on pairs, as `Matmul` does: x has T rows or T * k, and each expert has its own row
// of the op's table. A pair whose id is out of range faults the device. Without, every row takes the table's only row.
#pragma once

#include "bitmill/tensor.h"

namespace bitmill {

/// y[pair][i] = x[pair][order[expert][i]], for weights whose columns are sorted. An index out of range gives zero and
/// faults the device.
struct GatherColumns {
  Tensor x;           // f32 [M, K]
  Tensor expert_ids;  // i32 [T, k]
  Tensor order;       // i32 [experts, K]
  Tensor y;           // f32 [pairs, K]
};

/// For each pair in turn, sums[expert][i] += x[pair][i]^2 and counts[expert] += 1: an importance matrix.
struct SumSquares {
  Tensor x;           // f32 [M, K]
  Tensor expert_ids;  // i32 [T, k]
  Tensor sums;        // f32 [experts, K]
  Tensor counts;      // i32 [1, experts]
};

/// How such an op's pairs map to the rows of x and of `expert_ids`.
struct InputPairs {
  int64_t slots;  // of a token
  int64_t count;
  int64_t per_row;  // of x

  InputPairs(const Tensor& x, const Tensor& expert_ids)
      : slots(expert_ids ? expert_ids.cols : 1),
        count(expert_ids ? expert_ids.rows * slots : x.rows),
        per_row(x.rows == count ? 1 : slots) {}
};

}  // namespace bitmill

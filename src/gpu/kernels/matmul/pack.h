// The short kernels between matmuls, which add up terms and pack activations.
#pragma once

#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/matmul/terms.h"

namespace bitmill::gpu {

/// Fills `packed`, which has no groups.
void lower_pack(const Rows& rows, const Packed& packed, Plan& plan);

/// Packs each row of x into the place of every pair that uses it, and unless `sorted` fills in the groups.
/// `results`, if present, has a row for each pair, which becomes zero if the pair's id is out of range.
void lower_pack_pairs(const Tensor& x, const Packed& packed, bool sorted, const Tensor& results, Plan& plan);

/// Stores the sums in y, and packs them too if the next op wants that.
void lower_sum(const Rows& rows, const PackFormat& wanted, bool in_chain, Plan& plan);

}  // namespace bitmill::gpu

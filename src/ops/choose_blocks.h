// The indexer of sparse attention.
#pragma once

#include "ops/attention.h"

namespace bitmill {

constexpr int64_t kMaxIndexHeads = 16;
constexpr int64_t kMaxIndexDim = 256;

/// Chooses the blocks of keys that each row will see.
///
/// A block's key is the mean of its tokens' rows of k, normalised, and turned by the position of the first. Each head
/// of q is normalised and turned by its own. A row scores each block that ends at or before it with the sum over its
/// heads of max(0, q . key), and keeps the best, in rising order; ties go to the earlier block. While all blocks fit,
/// the row of `blocks.chosen` is 0, 1, 2 and so on to its end.
///
/// The cache is this op's alone. It keeps each row of k, but for a block's last token, whose slot holds the block's
/// key; both are rounded to the 11 bits of f16. So a sequence may go on from any position, as with attention.
struct ChooseBlocks {
  Tensor q;  // float [M, heads * head_dim]
  Tensor k;  // float [M, head_dim]
  KeyBlocks blocks;
  KvCache cache;  // all of its `head_dim` is `latent`
  Batch batch;    // with no rotary positions
  RmsScale q_norm;
  RmsScale k_norm;
  Rotation rotation;  // it and the norms are required
};

}  // namespace bitmill

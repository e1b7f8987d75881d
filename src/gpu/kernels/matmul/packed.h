// Activations in the form that the tiled matmul reads, and the kernels that make it.
//
// Rows are taken in "token blocks". A block is a sequence of SwizzledTiles, each 64 values of k for every token, with
// k in the order of TileReader's fragments. A row is normalised, and scaled by a power of two so that f16 holds it;
// the epilogue multiplies by the row's factor to undo that.
#pragma once

#include <optional>

#include "gpu/kernels/tiles/weights.h"
#include "gpu/lang/value.h"
#include "ops/ops.h"

namespace bitmill::gpu {

/// (token, slot) pairs sorted by expert, into blocks of one expert each. All are device addresses of 32-bit words.
struct ExpertGroups {
  int64_t most_blocks = 0;
  int block_tokens = 0;
  std::byte* block_count = nullptr;
  std::byte* blocks = nullptr;  // [block]: its expert, and how many of its places are taken
  std::byte* pairs = nullptr;   // [place]: the pair there
  std::byte* places = nullptr;  // [pair]: its place, or -1 if its id is out of range
  bool reused = false;          // from the op before
};

ExpertGroups lower_sort(const Tensor& ids, int64_t experts, int block_tokens, bool in_chain, Plan& plan);

/// The power of two that takes a magnitude, given as its bits, to between 2^14 and 2^15, and its inverse.
struct HalfRange {
  F32 scale;
  F32 factor;

  explicit HalfRange(U32 largest) {
    const U32 exponent = max(largest >> 23, 32);  // biased by 127
    scale = bitcast<float>((2 * 127 + 14 - exponent) << 23);
    factor = bitcast<float>((exponent - 14) << 23);
  }
};

struct PackFormat {
  int tile_cols = 0;
  int block_tokens = 0;
  ir::MmaKind kind = ir::MmaKind::f16;

  auto operator<=>(const PackFormat&) const = default;
};

struct Packed {
  PackFormat format;
  std::byte* values = nullptr;
  std::byte* factors = nullptr;  // f32 [place]
  std::optional<ExpertGroups> groups;
  /// A decode batch: bound by memory, and so run with the footprint of chain.h.
  bool in_chain = false;
};

/// The rows of the product, before any mix.
inline int64_t product_rows(const Matmul& op) {
  return op.expert_mix ? op.expert_ids.rows * op.expert_ids.cols : op.y.rows;
}

/// With expert ids it sorts first. Unless the op has a mix, it sets y's row to zero for a pair whose id is out of
/// range.
Packed lower_pack(const Matmul& op, int64_t experts, const PackFormat& format, Plan& plan);

/// y[t] (+)= the sum over j of mix[t][j] * results[t * k + j], leaving out the pairs whose id is out of range.
void lower_combine(const Tensor& results, const Packed& packed, const Matmul& op, Plan& plan);

}  // namespace bitmill::gpu

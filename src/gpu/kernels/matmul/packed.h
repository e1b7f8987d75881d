// Activations in the form that the tiled matmul reads, and the kernels that make it.
//
// Rows are taken in "token blocks". A block is a sequence of SwizzledTiles, each 64 values of k for every token, with
// k in the order of TileReader's fragments. A row is normalised, and scaled by a power of two so that f16 holds it;
// the epilogue multiplies by the row's factor to undo that.
#pragma once

#include <optional>

#include "gpu/kernels/tiles/weights.h"
#include "ops/ops.h"

namespace bitmill::gpu {

/// (token, slot) pairs sorted by expert, into blocks of one expert each. All are device addresses of 32-bit words.
struct ExpertGroups {
  int64_t most_blocks = 0;
  std::byte* block_count = nullptr;
  std::byte* blocks = nullptr;  // [block]: its expert, and how many of its places are taken
  std::byte* pairs = nullptr;   // [place]: the pair there
  std::byte* places = nullptr;  // [pair]: its place, or -1 if its id is out of range
};

ExpertGroups lower_sort(const Tensor& ids, int64_t experts, int block_tokens, Plan& plan);

/// y[t] (+)= the sum over j of mix[t][j] * results[t * k + j].
void lower_combine(const Tensor& results, const Tensor& mix, const Tensor& y, bool accumulate, Plan& plan);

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
};

/// With expert ids it sorts first, and sets y's row to zero for a pair whose id is out of range. The op has no mix.
Packed lower_pack(const Matmul& op, int64_t experts, const PackFormat& format, Plan& plan);

}  // namespace bitmill::gpu

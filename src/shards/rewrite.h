// Turns the ops of one device into those of each rank.
//
// Every rank has a copy of every buffer, and by default runs every op on its own. A matmul whose weights are split by
// rows leaves each rank with some columns of y. Attention takes those as its heads, and a matmul split by columns as
// its inputs, whose results are then summed over the ranks. Any other op that meets such a tensor has it gathered
// first, so an op that is unknown here is merely not made faster.
#pragma once

#include <map>
#include <span>
#include <variant>
#include <vector>

#include "ops/ops.h"
#include "shards/split_weights.h"

namespace bitmill::shards {

/// In place, over all ranks.
struct AllReduce {
  float* values = nullptr;
  int64_t count = 0;  // with none, it only ends a program of the device
};

/// Its ops have rank 0's addresses, and `RankWeights`.
using RankSteps = std::vector<std::variant<Op, AllReduce>>;

/// Memory of every rank. The steps may run only if it is at least as large as they say.
struct Workspace {
  std::byte* spare = nullptr;
  std::byte* zeros = nullptr;
};

struct Rewritten {
  std::vector<RankSteps> ranks;
  int64_t spare_bytes = 0;
  int64_t zero_bytes = 0;
};

/// Who holds the pages of each KV cache.
struct CacheHomes {
  int ranks = 0;
  bool by_layers = false;
  std::map<const void*, int> owners;  // by layers: the rank that first used each

  [[nodiscard]] bool splits_heads(const KvLayout& layout) const { return !by_layers && layout.heads % ranks == 0; }
};

/// The ops have been validated for `device`, and their weights are `SplitWeights`.
Rewritten rewrite(std::span<const Op> ops, const Device& device, const Workspace& workspace, CacheHomes& caches);

}  // namespace bitmill::shards

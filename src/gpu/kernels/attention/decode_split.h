// How decode attention shares a batch's contexts among its blocks, and joins their results.
//
// The contexts are laid end to end in chunks and cut into equal splits, as stream-K does. A context that crosses the
// end of a split is cut there into pieces, unless it is so short that joining them would take longer than it saves.
#pragma once

#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/attention/variant.h"

namespace bitmill::gpu {

constexpr int kChunkTokens = 16;

/// One split's part of one sequence.
struct ContextPiece {
  U32 sequence;
  U32 given_position;  // unchecked
  KeyRange keys;       // that the sequence's row sees; the last is its own
  U32 first_chunk;
  U32 end_chunk;
  U32 first_split;  // the sequence's pieces belong to `count` splits from this one on
  U32 count;
  U32 table_row = sequence;  // of the page table
};

struct ContextSplit {
  KernelBuilder& k;
  const PagedCache& cache;
  const Variant& variant;
  U32 index;
  int count;  // of splits
  int round;  // the number of a context's chunks that a block works on at once

  /// Needs the whole warp.
  void for_each_piece(const std::function<void(const ContextPiece&)>& body) const;
  /// The same for a batch of one, which needs no search.
  void for_piece_of_only_sequence(const std::function<void(const ContextPiece&)>& body) const;
};

/// Some columns of the result over a part of the context: sums of values, with weights `exp2(score - max_score)`.
struct PartialResult {
  F32 max_score;
  F32 weight_sum;
  Vals<float> sums;
};

/// The result over all of them, scaled so that the weights sum to 1.
PartialResult join(const std::vector<PartialResult>& parts);

}  // namespace bitmill::gpu

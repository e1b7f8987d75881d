// How decode attention shares a batch's contexts among teams of blocks, and joins their results.
//
// The contexts are laid end to end in chunks, and each team takes an equal stretch. A context that crosses the end of a
// stretch is cut there, unless it is so short that joining the pieces would take longer than it saves.
#pragma once

#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/attention/variant.h"

namespace bitmill::gpu {

constexpr int kChunkTokens = 16;

/// A team's part of one sequence.
struct ContextPiece {
  U32 sequence;
  U32 given_position;  // unchecked
  U32 position;
  U32 window_start;
  U32 first_chunk;
  U32 end_chunk;
  U32 first_team;  // the sequence's pieces belong to `count` teams from this one on
  U32 count;
};

/// `round` is the number of chunks that a block works on at once. Needs the whole warp.
void for_each_piece(KernelBuilder& k, const PagedCache& cache, const Variant& variant, U32 team, int teams, int round,
                    const std::function<void(const ContextPiece&)>& body);

/// The same for a batch of one, which needs no search.
void for_piece_of_only_sequence(KernelBuilder& k, const PagedCache& cache, const Variant& variant, U32 team, int teams,
                                int round, const std::function<void(const ContextPiece&)>& body);

/// Some columns of the result over a part of the context: sums of values, with weights `exp2(score - peak)`.
struct PartialResult {
  F32 peak;
  F32 total;  // of the weights
  Vals<float> sums;
};

/// The result over all of them, with a total of 1.
PartialResult join(const std::vector<PartialResult>& parts);

}  // namespace bitmill::gpu

// Gated DeltaNet on the tensor cores, 32 tokens at a time.
//
// Let G_i be the decay from a chunk's start up to its token i, b_i the token's strength, and S the state before the
// chunk. What the tokens add to the state is K^T U, where each row of U depends on those before it:
//   u_i = b_i (v_i - G_i S^T k_i - sum over j < i of (G_i / G_j) (k_i . k_j) u_j)
// That is a triangular system, so with T its inverse times b, and P_ij = (G_i / G_j) (q_i . k_j) for j <= i:
//   U = T (V - G K S);   O = G Q S + P U;   S' = G_last S + K^T (G_last / G) U
// Only S is serial. One kernel makes all else for every chunk at once, and a second goes through the chunks in order.
#pragma once

#include "gpu/kernels/common/excess.h"
#include "gpu/kernels/common/row_tile.h"
#include "gpu/kernels/delta/delta.h"

namespace bitmill::gpu {

constexpr int kChunkTokens = 32;

/// Padded rows of f16 in a `ChunkRecord`, one for each token.
struct RecordRows {
  int offset = 0;
  int columns = 0;

  [[nodiscard]] int end() const { return offset + kChunkTokens * RowTile::padded_pitch(2 * columns); }
  [[nodiscard]] RowTile in(Bytes record) const { return RowTile::padded(record + offset, 2 * columns); }
};

/// V and the state are scaled so that their largest number lies in this binade. A column of the state grows by no more
/// than the length of what is written to it, so nothing in a chunk passes 14 times that number, which f16 still holds.
constexpr int kDeltaBinade = 10;

/// What the first kernel leaves for a chunk of one head, laid out as the second reads it in shared memory.
struct ChunkRecord {
  explicit ChunkRecord(const DeltaProblem& p)
      : q{0, p.key_dim},
        k{q.end(), p.key_dim},
        v{k.end(), p.value_dim},
        solve{v.end(), kChunkTokens},
        attend{solve.end(), kChunkTokens},
        from_start(attend.end()),
        to_end(from_start + 4 * kChunkTokens),
        v_factors(to_end + 4 * kChunkTokens),
        bytes(v_factors + 4 * kChunkTokens) {}

  RecordRows q, k, v;
  RecordRows solve;   // T
  RecordRows attend;  // P
  int from_start;     // G, in f32
  int to_end;         // G_last / G
  int v_factors;      // the power of two that each row of v was divided by
  int bytes;

  [[nodiscard]] Bytes in_scratch(KernelBuilder& kernel, U32 chunk, U32 head) const {
    return kernel.global<uint8_t>("records") + mul_wide(head * kernel.scalar<uint32_t>("chunks") + chunk, bytes);
  }
};

/// The number of a sequence's first chunk. Leaving a spare one after each sequence spares a sum over the others.
inline U32 first_chunk(KernelBuilder& k, U32 sequence, U32 start_row) {
  const U32 single_rows = k.scalar<uint32_t>("single_rows");
  return (start_row - single_rows) / kChunkTokens + (sequence - single_rows);
}

Kernel prepare_chunks(const DeltaProblem& problem, const Target& target);

}  // namespace bitmill::gpu

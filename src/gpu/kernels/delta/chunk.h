// Gated DeltaNet on the tensor cores, 32 tokens at a time.
//
// Let G_i be the decay from a chunk's start up to its token i, b_i the token's strength, and S the state before the
// chunk. What the tokens add to the state is K^T U, where each row of U depends on those before it:
//   u_i = b_i (v_i - G_i S^T k_i - sum over j < i of (G_i / G_j) (k_i . k_j) u_j)
// That is a triangular system, so with T its inverse times b, and P_ij = (G_i / G_j) (q_i . k_j) for j <= i:
//   U = T (V - G K S);   O = G Q S + P U;   S' = G_last S + K^T (G_last / G) U
// Only S is serial. One kernel makes all else for every chunk at once, and a second goes through the chunks in order.
#pragma once

#include "gpu/kernels/delta/delta.h"

namespace bitmill::gpu {

constexpr int kChunkTokens = 32;

/// Rows of f16 in a `ChunkRecord`, one for each token, padded so that eight of them lie in different banks.
struct HalfRows {
  int offset = 0;
  int pitch = 0;

  HalfRows(int at, int columns) : offset(at), pitch(2 * columns + 16) {}
  [[nodiscard]] int end() const { return offset + kChunkTokens * pitch; }
  [[nodiscard]] Bytes at(Bytes record, U32 row, U32 column) const {
    return record + (row * pitch + column * 2) + offset;
  }
  // What `load_matrices` needs for the 16 x 16 tile at (row, column), to give:
  /// an A fragment; or, transposed, the two B fragments in which the rows are summed over
  [[nodiscard]] Bytes down_first(Bytes record, U32 lane, int row, int column) const {
    return at(record, lane % 16, lane / 16 * 8) + (row * pitch + column * 2);
  }
  /// the two B fragments in which the columns are summed over; or, transposed, the tile's transpose as C fragments
  [[nodiscard]] Bytes across_first(Bytes record, U32 lane, int row, int column) const {
    return at(record, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8) + (row * pitch + column * 2);
  }
};

/// What the first kernel leaves for a chunk of one head, laid out as the second reads it in shared memory.
struct ChunkRecord {
  explicit ChunkRecord(const DeltaProblem& p)
      : q(0, p.key_dim),
        k(q.end(), p.key_dim),
        v(k.end(), p.value_dim),
        solve(v.end(), kChunkTokens),
        attend(solve.end(), kChunkTokens),
        from_start(attend.end()),
        to_end(from_start + 4 * kChunkTokens),
        bytes(to_end + 4 * kChunkTokens) {}

  HalfRows q, k, v;
  HalfRows solve;   // T
  HalfRows attend;  // P
  int from_start;   // G, in f32
  int to_end;       // G_last / G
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

/// Two values as f16, held within its range.
inline U32 pack_clamped(F32 low, F32 high) {
  const F16x2 limit = HalfPair{0x7BFF7BFF};
  return bitcast<uint32_t>(max(min(pack_f16(low, high), limit), F16x2(HalfPair{0xFBFFFBFF})));
}

Kernel prepare_chunks(const DeltaProblem& problem, const Target& target);

}  // namespace bitmill::gpu

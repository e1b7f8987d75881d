// What a block of decode attention serves, and what it keeps in shared memory.
#pragma once

#include "gpu/kernels/attention/attention.h"
#include "gpu/kernels/attention/decode_split.h"

namespace bitmill::gpu {

/// A block serves up to eight query heads of each of a few KV heads. Every split has enough blocks for all heads.
struct DecodeShape {
  static constexpr int kMostHeads = 8;
  static constexpr int kMostKvHeads = RowTile::kGroupRows / 2;  // so that their newest keys and values are one group
  static constexpr int kTokenNumbers = 4;

  DecodeShape(const AttentionInputs& in, int kv_heads_a_block, int blocks_an_sm, const Target& target);

  [[nodiscard]] int block_heads() const { return kv_heads * heads; }
  /// Of a split's result for one piece.
  [[nodiscard]] int piece_floats() const { return blocks_a_split * block_heads() * result_pitch; }

  int kv_heads;   // of a block
  int subgroups;  // blocks that share a KV head
  int heads;      // query heads that a block serves for each KV head
  int blocks_a_split;
  int splits;
  int result_pitch;  // floats: the columns of one head, then their maximum score
  int side_bytes;    // the keys of a chunk, or its values
  int buffer_bytes;  // of a warp
  int newest_bytes;
  int warps = 0;
};

struct DecodeBlock {
  DecodeBlock(KernelBuilder& builder, const DecodeAttentionProblem& p, const DecodeShape& s);

  /// The warps that share a KV head.
  [[nodiscard]] int round() const { return shape.warps / shape.kv_heads; }
  /// Of one of the block's KV heads, the row of `newest` that holds this step's key or value.
  static U32 newest_row(U32 kv_head, U32 side) { return kv_head * 2 + side; }

  KernelBuilder& k;
  const DecodeAttentionProblem& problem;
  const DecodeShape& shape;
  const KvPage& page;
  PagedCache cache;

  U32 split;
  U32 index_in_split;
  U32 first_kv_head;
  U32 first_head;  // among all query heads. The block's are consecutive
  U32 head_count;
  U32 own_kv_head;  // this warp's, among the block's

  Bytes buffers;  // [warp]: a chunk's keys and values, and at the end of a piece the warp's sums as [head][column]
  RowTile queries;
  RowTile newest;
  Ptr<uint16_t> newest_exponents;
  Ptr<float> newest_scales;
  // This warp's:
  Ptr<float> token_numbers;  // [kTokenNumbers][token of the chunk]
  Mbarrier landed;           // [side]
};

}  // namespace bitmill::gpu

#include "gpu/kernels/attention/decode_block.h"

#include "gpu/kernels/attention/packed_head.h"
#include "gpu/kernels/common/chain.h"

namespace bitmill::gpu {
namespace {

/// Equal contexts are cut nowhere if the splits divide their number, and batches tend to be multiples of eight.
int even_splits(int most) { return most > 32 ? most / 8 * 8 : std::max(1, most); }

/// As many as leave each the registers that it needs, with two blocks on an SM.
int most_warps(const KvPage& page) {
  if (page.head_dim > 128) return page.head_dim <= 256 ? 8 : 4;
  if (!page.quantized()) return page.heads == 1 && page.head_dim <= 64 ? 10 : 12;
  return page.head_dim % 64 == 0 ? 10 : 8;
}

/// Up to the end of the first `rows` rows of a swizzled group.
int bytes_of_first_rows(int rows, int row_bytes) {
  const int unused = row_bytes % RowTile::kLineBytes == 0 ? (RowTile::kGroupRows - rows) * RowTile::kLineBytes : 0;
  return RowTile::kGroupRows * row_bytes - unused;
}

}  // namespace

DecodeShape::DecodeShape(const AttentionInputs& in, int kv_heads_a_block, int blocks_an_sm, const Target& target)
    : kv_heads(kv_heads_a_block),
      subgroups(ceil_div(in.group, kMostHeads)),
      heads(ceil_div(in.group, subgroups)),
      blocks_a_split(in.page.heads * subgroups / kv_heads),
      splits(even_splits(target.sm_count * blocks_an_sm / blocks_a_split)),
      result_pitch(in.page.head_dim + 4),
      side_bytes(kChunkTokens * in.page.row_bytes()),
      buffer_bytes(round_up(std::max(2 * side_bytes, kMostHeads * result_pitch * 4), RowTile::kLineBytes)),
      newest_bytes(bytes_of_first_rows(2 * kv_heads, in.page.row_bytes())) {
  // Besides its buffer, a warp has two barriers, each head's softmax, and its tokens' numbers.
  constexpr int kBytesAWarp = 16 + 4 * (2 * kMostHeads + kTokenNumbers * kChunkTokens);
  const int other_bytes = newest_bytes + block_heads() * PackedQuery::pitch(in.page.head_dim) + 128;
  warps = std::min(most_warps(in.page), (chain_shared_bytes(target) - other_bytes) / (buffer_bytes + kBytesAWarp));
}

DecodeBlock::DecodeBlock(KernelBuilder& builder, const DecodeAttentionProblem& p, const DecodeShape& s)
    : k(builder),
      problem(p),
      shape(s),
      page(p.in.page),
      cache(k, page),
      split(k.block_index() / s.blocks_a_split),
      index_in_split(k.block_index() % s.blocks_a_split),
      first_kv_head(index_in_split / s.subgroups * s.kv_heads),
      first_head(first_kv_head * p.in.group + index_in_split % s.subgroups * s.heads),
      head_count(min(s.kv_heads * p.in.group - index_in_split % s.subgroups * s.heads, U32(s.block_heads()))),
      own_kv_head(s.kv_heads > 1 ? k.warp() / round() : U32(0)),
      buffers(k.shared<uint8_t>(s.warps * s.buffer_bytes, RowTile::kLineBytes)),
      queries(PackedQuery::rows(k.shared<uint8_t>(s.block_heads() * PackedQuery::pitch(page.head_dim)), page.head_dim)),
      newest(RowTile::swizzled(k.shared<uint8_t>(s.newest_bytes), page.row_bytes())),
      newest_exponents(k.shared<uint16_t>(2 * s.kv_heads)),
      newest_scales(k.shared<float>(2 * s.kv_heads)),
      token_numbers(k.shared<float>(s.warps * DecodeShape::kTokenNumbers * kChunkTokens) +
                    k.warp() * (DecodeShape::kTokenNumbers * kChunkTokens)),
      landed(Mbarrier::allocate(k, 2 * s.warps)[k.warp() * 2]) {}

}  // namespace bitmill::gpu

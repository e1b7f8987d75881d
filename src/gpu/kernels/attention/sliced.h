// Flash attention in which several warps share each 16 rows and slice the head between them. Each holds its slice of
// the queries and of the output in registers, so a head can be as wide as a latent and a block as small as one token's
// heads. They add up their partial scores through shared memory, and each then works out the same softmax.
//
// One kernel serves prompts and decoding: where the rows make too few blocks, contexts are cut into pieces, and a
// second launch joins those.
#pragma once

#include "gpu/kernels/attention/flash_rows.h"

namespace bitmill::gpu {

struct SlicedProblem {
  static constexpr int kKeys = KvPage::kTokens;  // in a tile
  static constexpr int kLineColumns = RowTile::kLineBytes / 2;

  FlashAttentionProblem flash;
  int rows = 0;    // of a block
  int slices = 0;  // each takes its share of every line of a key
  int stages = 0;
  int score_buffers = 0;
  bool in_pieces = false;

  auto operator<=>(const SlicedProblem&) const = default;

  [[nodiscard]] int row_tiles() const { return ceil_div(rows, kFragmentRows); }
  [[nodiscard]] int threads() const { return slices * row_tiles() * kWarpSize; }
  /// A row of a tile is padded to whole lines, with copies of its columns.
  [[nodiscard]] int key_lines() const { return ceil_div(flash.page.head_dim, kLineColumns); }
  [[nodiscard]] int value_lines() const { return ceil_div(flash.page.value_dim(), kLineColumns); }
  [[nodiscard]] int side_bytes() const { return kKeys * key_lines() * RowTile::kLineBytes; }
  [[nodiscard]] int stage_bytes() const { return flash.page.sides() * side_bytes(); }
  [[nodiscard]] int score_bytes() const { return slices * row_tiles() * kFragmentRows * kKeys * 4; }
};

/// A block's share of the rows and keys, and its shared memory. A warp has tile `warp % row_tiles` of the rows.
class SlicedBlock {
 public:
  /// Reads constant memory alone.
  SlicedBlock(KernelBuilder& k, const SlicedProblem& p);

  /// What a warp keeps for all its keys.
  struct Rows {
    FlashRows flash;
    std::vector<FragmentA> queries;  // the slice's steps of each line in turn
    FlashRows::PerRow units;
  };

  /// Waits for the previous kernel, starts the copies of the first `ahead` tiles, each a group, and calls `attend` once
  /// the first has landed. Then writes the sums, whose 16 columns from c on are the head's from `column_of(c)` on.
  void run(int ahead, const std::function<void(const Rows&)>& attend, const std::function<U32(int)>& column_of) const;

  [[nodiscard]] U32 slice() const { return slice_; }
  /// The piece's keys, from the start of a tile.
  [[nodiscard]] U32 begin() const { return begin_; }
  [[nodiscard]] U32 end() const { return end_; }

  /// Starts on the next tile, which begins at `key`, and commits a group even if that lies past the end.
  void fetch(U32 key, U32 stage) const;
  [[nodiscard]] RowTile tile(U32 stage, KvPage::Side side) const;
  [[nodiscard]] TileExponents exponents(U32 stage) const;

  /// With a barrier between them, these two turn a slice's partial scores into the whole.
  void share(const FragmentC<>& partial, U32 buffer) const;
  void add_shared(const VarFragmentC& scores, U32 buffer) const;

 private:
  [[nodiscard]] std::vector<FragmentA> load_queries(const RowTile& from) const;
  void fetch_row(U32 key, U32 row, U32 stage) const;
  [[nodiscard]] Ptr<float> partial_scores(U32 buffer, U32 slice) const;
  void write(const FlashRows& rows, const std::function<U32(int)>& column_of) const;
  void write_log_sum(U32 row, F32 log_sum) const;
  /// Among the queries of all rows.
  [[nodiscard]] U32 query_of(U32 token, U32 head) const;

  KernelBuilder& k_;
  const SlicedProblem& p_;
  FlashBlock block_;
  U32 slice_;
  U32 first_row_;  // of this warp
  U32 begin_;
  U32 end_;
  Var<uint32_t> next_page_;  // a page table's entry, loaded a tile early; not for sparse attention
  Bytes memory_;             // the stages and then the scores. At first the queries lie in what is still unused
  Ptr<uint32_t> exponents_;
};

Kernel sliced_attention_sm80(const SlicedProblem& p, const Target& target);
Kernel sliced_attention_sm90(const SlicedProblem& p, const Target& target);

}  // namespace bitmill::gpu

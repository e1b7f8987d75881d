// What every form of flash attention shares: a block's rows and keys, and their way into shared memory.
//
// A block's rows are (token, query head) pairs of one KV head, with the heads of a token adjacent. So a tile of keys
// serves the whole group, and a block spans few positions, which leaves little of a causal tile masked.
#pragma once

#include "gpu/kernels/attention/attention.h"
#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/attention/softmax.h"

namespace bitmill::gpu {

/// The threads that bring a tile into shared memory, eight to a row.
struct CopyThreads {
  U32 index;
  int count;
};

/// Bytes of an int8 cache as f16.
Vals<uint32_t> widen_kv_bytes(const Vals<uint32_t>& codes, F32 scale);

/// One block's work. Blocks are numbered from the end of the batch, so that a sequence's longest ones start first.
class FlashBlock {
 public:
  /// The argument "blocks". Where the sequences begin is known only on the device, so some may have no rows.
  static int64_t count(const FlashAttentionProblem& problem, int block_rows, int64_t rows, int64_t sequences);

  FlashBlock(KernelBuilder& k, const FlashAttentionProblem& problem, int block_rows, U32 number);

  [[nodiscard]] Bool has_rows() const { return first_ < end_; }
  /// The keys that some row sees, and those that all rows see.
  [[nodiscard]] KeyRange keys() const { return keys_; }
  [[nodiscard]] Bool needs_mask(U32 first_key, int count) const;

  [[nodiscard]] U32 row_count() const { return min(end_ - first_, U32(block_rows_)); }
  /// Rows past the sequence's end repeat its last one, and are not written.
  [[nodiscard]] U32 real_row(U32 row) const { return min(row, end_ - 1 - first_); }
  [[nodiscard]] KeyRange keys_of(U32 row) const;
  /// What the variant makes of a row's scaled score for a key.
  [[nodiscard]] F32 score(U32 row, U32 key, F32 scaled) const;

  /// What a row's sums are multiplied by once it has met all its keys.
  [[nodiscard]] F32 output_factor(U32 row, const OnlineSoftmax& softmax) const;
  /// Calls `body(token, head)` unless the row lies past the block's end.
  void with_query(U32 row, const std::function<void(U32, U32)>& body) const;
  void with_output(U32 row, const std::function<void(const TensorRef&)>& write) const;

  /// The `PackedQuery` of the first row, in global memory.
  [[nodiscard]] Bytes queries() const;
  /// Where one of `keys()` lies. A sparse variant needs blocks that keep within one token.
  [[nodiscard]] U32 position_of_key(U32 key) const;
  [[nodiscard]] U32 page_of(U32 position) const { return cache_.page_of(sequence_, position); }
  /// The page table's entries for `count` keys.
  [[nodiscard]] Vals<uint32_t> pages(U32 first_key, int count) const;
  /// In the cache, given such an entry: the page's rows, and its exponents from a key on.
  [[nodiscard]] RowTile rows(U32 page, KvPage::Side side) const { return p_.page.rows(head(page), side); }
  [[nodiscard]] Bytes exponents(U32 page, U32 key) const {
    return p_.page.exponents(head(page), key % KvPage::kTokens).as<uint8_t>();
  }
  [[nodiscard]] Bytes head(U32 page) const { return cache_.head(page, kv_head_); }
  /// Brings some columns of `count` keys or values to `to` as f16, with finite numbers for those that no row sees.
  /// An f16 cache comes by `copy_async`, and bytes by plain stores.
  void fetch(const CopyThreads& threads, const RowTile& to, KvPage::Side side, U32 first_key, int count,
             const Vals<uint32_t>& pages, U32 first_column, int columns) const;

  void report_faults() const { cache_.report_faults(); }

 private:
  /// The row's place among its KV head's queries.
  [[nodiscard]] U32 query_of(U32 row) const { return min(first_ + row, end_ - 1); }

  KernelBuilder& k_;
  FlashAttentionProblem p_;
  int block_rows_;
  PagedCache cache_;
  U32 kv_head_;
  U32 sequence_;
  U32 first_;  // the block's first row and the sequence's end, counted in rows of a block over the whole batch
  U32 end_;
  U32 position_shift_;  // from a token's index in the batch to its position
  U32 last_position_;
  KeyRange keys_;
  KeyRange common_keys_;  // empty if first > last
};

}  // namespace bitmill::gpu

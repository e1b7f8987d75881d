// What the two forms of flash attention share: a block's rows and keys, the way into shared memory, masks and softmax.
//
// A block's rows are (token, query head) pairs of one KV head, with the heads of a token adjacent. So a tile of keys
// serves the whole group, and a block spans few positions, which leaves little of a causal tile masked.
#pragma once

#include "gpu/kernels/attention/attention.h"
#include "gpu/kernels/attention/paged_cache.h"
#include "gpu/kernels/attention/softmax.h"

namespace bitmill::gpu {

/// The threads that bring a tile into shared memory.
constexpr int kCopyThreads = 128;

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

  // Rows past the sequence's end repeat its last one, and are not written.
  [[nodiscard]] KeyRange keys_of(U32 row) const;
  /// The row's place among its KV head's queries.
  [[nodiscard]] U32 query_of(U32 row) const { return min(first_ + row, end_ - 1); }

  /// What a row's sums are multiplied by once it has met all its keys.
  [[nodiscard]] F32 output_factor(U32 row, const RunningSoftmax& softmax) const;
  void with_output(U32 row, const std::function<void(const TensorRef&)>& write) const;

  /// Starts the copy of `count` rows of queries. `thread` is below kCopyThreads.
  void fetch_queries(U32 thread, const SharedRows& to, U32 first_row, int count) const;
  /// The page table's entries for `count` keys.
  [[nodiscard]] Vals<uint32_t> pages(U32 first_key, int count) const;
  /// Brings some columns of `count` keys or values to `to` as f16, with finite numbers for those that no row sees.
  /// An f16 cache comes by `copy_async`, and bytes by plain stores.
  void fetch(U32 thread, const SharedRows& to, KvPage::Side side, U32 first_key, int count, const Vals<uint32_t>& pages,
             U32 first_column, int columns) const;

  void report_faults() const { cache_.report_faults(); }

 private:
  [[nodiscard]] U32 token_of(U32 row) const { return min(first_ + row, end_ - 1) / p_.group; }
  void fetch_bytes(U32 thread, Bytes to, int line_pitch, Bytes codes, F32 scale, int columns) const;

  KernelBuilder& k_;
  FlashAttentionProblem p_;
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

/// Sixteen rows of a block in the fragments of one warp, from scores to output.
class FlashRows {
 public:
  FlashRows(KernelBuilder& k, const FlashAttentionProblem& problem, const FlashBlock& block, U32 first_row,
            int columns);

  /// The C fragments of the output.
  [[nodiscard]] const Vars<float>& sums() const { return sums_; }

  /// Takes a tile's scores as C fragments, and leaves its weights there. Returns the factors for `rescale`.
  [[nodiscard]] Vals<float> weigh(const Vars<float>& scores, U32 first_key) const;
  void rescale(const Vals<float>& factors) const;
  /// Writes the sums from `first_column` on. With `overlaps`, the first 16 of them are another block's to write.
  void write(U32 first_column = 0, Bool overlaps = false) const;

 private:
  KernelBuilder& k_;
  const FlashBlock& block_;
  Variant variant_;
  U32 row_;  // this lane has it and the eighth after it
  std::vector<RunningSoftmax> softmax_;
  Vars<float> sums_;
};

/// A tile's weights as A fragments, four registers for each 16 keys.
Vals<uint32_t> weight_fragments(const Vars<float>& weights);

}  // namespace bitmill::gpu

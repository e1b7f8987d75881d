// Sixteen rows of a flash attention block in the fragments of one warp, from scores to output.
#pragma once

#include "gpu/kernels/attention/flash.h"

namespace bitmill::gpu {

/// The exponents of a tile's keys and values (kv_page.h) in shared memory. Those of keys that no row sees may be
/// anything.
class TileExponents {
 public:
  TileExponents(KernelBuilder& k, Ptr<uint32_t> words, int count);

  /// If not, they can be skipped, and the result is the same to the bit.
  [[nodiscard]] Bool any() const { return any_; }
  /// For the column of a lane's `Cell`.
  [[nodiscard]] F32 of(KvPage::Side side, int column) const { return unpack_f16((own_ + column).load(), side); }

 private:
  Ptr<uint32_t> own_;
  Bool any_;
};

class FlashRows {
 public:
  /// A number for each of the lane's two rows.
  using PerRow = std::array<F32, 2>;

  FlashRows(KernelBuilder& k, const FlashAttentionProblem& problem, const FlashBlock& block, U32 first_row,
            int columns);

  [[nodiscard]] const VarFragmentC& sums() const { return sums_; }
  /// Of the lane's row 0 or 8.
  [[nodiscard]] const OnlineSoftmax& softmax(int row) const { return softmax_[row / 8]; }
  /// Of the rows' scores, from the block's queries in shared memory.
  [[nodiscard]] PerRow load_units(const RowTile& queries) const;

  /// Turns a tile's scores into its weights, in place. Returns the factors for `rescale`.
  [[nodiscard]] PerRow weigh(const VarFragmentC& scores, PerRow units, const TileExponents& exponents,
                             U32 first_key) const;
  void rescale(const PerRow& factors) const;
  /// Writes the sums from `first_column` on. With `overlaps`, the first 16 of them are another block's to write.
  void write(U32 first_column = 0, Bool overlaps = false) const;

 private:
  void mask(const VarFragmentC& scores, U32 first_key) const;

  KernelBuilder& k_;
  const FlashAttentionProblem& p_;
  const FlashBlock& block_;
  FragmentLane lane_;
  U32 row_;  // this lane has it and the eighth after it
  std::array<OnlineSoftmax, 2> softmax_;
  VarFragmentC sums_;
};

}  // namespace bitmill::gpu

// Up to eight rows of activations in a warp's registers, and their product with a tile, on the f16 tensor cores.
//
// Decoding the weights sets the pace. In a format that `has_inner_pairs`, the outer scale waits for the sums, and so
// do the mins: those meet the sums of their groups' activations in a product of their own. What is left of a weight is
// then its code times a small integer, which takes one instruction for a pair, and not two.
#pragma once

#include "gpu/kernels/matmul/packed.h"
#include "gpu/kernels/tiles/reader.h"
#include "gpu/lang/fragment.h"

namespace bitmill::gpu {

/// The activations of one column of tiles, as they were loaded.
class LoadedColumn {
 public:
  LoadedColumn(KernelBuilder& k, const PackFormat& format);

  /// Lanes past the last row repeat it, which costs no traffic.
  void load(U32 col) const;

 private:
  friend class FragmentDot;

  KernelBuilder& k_;
  const PackFormat& format_;
  Vars<uint32_t> words_;
  Vars<uint32_t> factors_;
};

class FragmentDot {
 public:
  static bool takes_row_scales(const TileLayout& layout) { return !has_inner_pairs(layout.format()); }

  /// Brings each row's runs to the factor of its largest. The column may then be loaded anew.
  FragmentDot(const LoadedColumn& column, const TileLayout& layout);

  /// The product with a tile, but for `factor`.
  [[nodiscard]] FragmentC<> multiply(TileReader& tile, const RowScales& scales) const;
  [[nodiscard]] F32 factor(Cell cell) const { return factors_[cell.column]; }

 private:
  void add_up_groups();
  [[nodiscard]] FragmentC<> over_steps(const std::function<Vals<uint32_t>(int step)>& weights) const;
  [[nodiscard]] FragmentC<> multiply_mins(TileReader& tile) const;

  KernelBuilder& k_;
  const TileLayout& layout_;
  Vals<uint32_t> words_;
  Vals<float> factors_;                // of the lane's two columns of C
  std::vector<FragmentB> group_sums_;  // for each two groups: their sums in f16, and then what that left out
};

}  // namespace bitmill::gpu

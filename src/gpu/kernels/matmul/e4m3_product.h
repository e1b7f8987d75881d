// E4M3 weights times E4M3 activations, on Hopper's FP8 tensor cores.
//
// A tile's codes are A fragments as they lie, so nothing is decoded. The tensor cores keep only about 14 bits of a sum,
// so each tile's 128 products start from zero, and are then added to the f32 sums with the scale of the tile's row.
#pragma once

#include "gpu/kernels/tiles/reader.h"
#include "gpu/lang/fragment.h"

namespace bitmill::gpu {

/// A tile in a warp's registers.
struct E4m3Tile {
  static constexpr int kCols = 128;  // one row of a SwizzledTile

  std::vector<FragmentA> steps;  // of 32 columns
  Vals<float> scales;            // of the lane's two rows

  explicit E4m3Tile(TileReader reader);
};

class E4m3Product {
 public:
  E4m3Product(KernelBuilder& k, int tokens);

  /// By a whole warpgroup. When it returns, `x` has been read.
  void add(const E4m3Tile& tile, const SwizzledTile& x, const VarFragmentC& sums) const;

 private:
  KernelBuilder* k_;
  std::vector<VarFragmentC> partials_;  // each for a slice of the tokens
};

}  // namespace bitmill::gpu

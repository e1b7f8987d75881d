#include "gpu/kernels/matmul/e4m3_product.h"

namespace bitmill::gpu {
namespace {

constexpr int kStepBytes = 32;

}  // namespace

E4m3Tile::E4m3Tile(TileReader reader) : scales{reader[0].scale(0), reader[1].scale(0)} {
  for (int column = 0; column < kCols / 4; column += kStepBytes / 4) {
    steps.emplace_back(Vals<uint32_t>{reader[0].stored_pair(column), reader[1].stored_pair(column),
                                      reader[0].stored_pair(column + 4), reader[1].stored_pair(column + 4)},
                       ir::MmaKind::e4m3);
  }
}

// The registers hold the sums of 256 tokens, but partial sums for only 128 beside them. In two slices, one can be
// scaled while the tensor cores work on the other.
E4m3Product::E4m3Product(KernelBuilder& k, int tokens) : k_(&k) {
  const int held = tokens > 128 ? tokens / 2 : tokens;
  const int slices = tokens > 128 ? 2 : 1;
  for (int i = 0; i < slices; ++i) partials_.emplace_back(k, held / slices);
}

void E4m3Product::add(const E4m3Tile& tile, const SwizzledTile& x, const VarFragmentC& sums) const {
  const int width = partials_[0].columns();
  const int slices = sums.columns() / width;
  const int in_flight = static_cast<int>(partials_.size());
  int started = 0;
  for (int slice = 0; slice < slices; ++slice) {
    for (; started < std::min(slices, slice + in_flight); ++started) {
      fence_wgmma(*k_);
      for (int step = 0; step < std::ssize(tile.steps); ++step) {
        wgmma(partials_[started % in_flight], tile.steps[step],
              x + (started * width * SwizzledTile::kRowBytes + step * kStepBytes), step > 0);
      }
      commit_wgmma(*k_);
    }
    await_wgmma(*k_, started - slice - 1);
    const FragmentC<> partial = *partials_[slice % in_flight];
    const VarFragmentC own = sums.column_range(slice * width, width);
    own.set((*own).map([&](Cell cell, F32 sum) { return fma(partial[cell], tile.scales[cell.row / 8], sum); }));
  }
}

}  // namespace bitmill::gpu

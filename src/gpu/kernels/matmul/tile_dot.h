// One row of activations in shared memory, and its product with a tile.
//
// Against integer codes the activations are 16-bit fixed point, with a scale for each span, split into a high and a low
// signed byte. The int8 mma then takes the codes as they are masked out: two instructions for eight 4-bit weights, and
// exact sums. Its eight columns would be wasted on one row, so columns 2t and 2t + 1 get the two bytes of span t and
// zeros elsewhere. Each lane thus receives the sums of its own span, and applies only its own scales.
//
// Against E4M3 codes the activations are f16, again with a scale for each span, and column 2t of an f16 mma gets span
// t. Against wider floats they stay f32, and the product is plain fma.
#pragma once

#include <array>

#include "gpu/kernels/tiles/layout.h"
#include "gpu/kernels/weights/context.h"

namespace bitmill::gpu {

class TileDot {
 public:
  /// The adjacent columns that one thread stages.
  static constexpr int kRun = 8;

  static int shared_bytes(const TileLayout& layout, int k_tiles);
  /// The whole block makes it, and passes a barrier before it multiplies.
  TileDot(KernelBuilder& k, const TileLayout& layout, int k_tiles, Bytes shared);

  /// Stores columns `kRun * run` on. Every lane calls it, with consecutive runs.
  void stage(U32 run, const Vals<float>& values, Bool in_range) const;

  /// The lane's part of the products of rows g and g + 8 of a tile with the activations of tile column `k_tile`.
  [[nodiscard]] std::array<F32, 2> multiply(Bytes tile, U32 k_tile) const;

 private:
  [[nodiscard]] Bytes chunk(U32 k_tile, U32 span, U32 index, U32 is_low) const;
  void stage_halves(U32 span, U32 within, const Vals<float>& values, Bool in_range) const;
  [[nodiscard]] std::array<F32, 2> multiply_e4m3(Bytes tile, U32 k_tile) const;
  [[nodiscard]] std::array<F32, 2> multiply_floats(Bytes tile, U32 k_tile) const;

  KernelBuilder* k_;
  TileLayout layout_;
  Bytes values_;
  Ptr<float> scales_;  // [k tile][span]
  Ptr<float> sums_;    // [k tile][span][group], in steps of the scale
  Vars<uint32_t> b_;   // stay zero in the lanes that hold the zeros
  DecodeContext context_;
};

}  // namespace bitmill::gpu

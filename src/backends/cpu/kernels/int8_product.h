// Integer codes times int8 activations. For each group, and each row in its own lane:
//
//   sum += dot(weight bytes, activation bytes) * scale * step + min * activation sum
//
// int8_stream.h and int8_panel.h do this same arithmetic in the same order, so a token's result does not depend on the
// others in its step.
//
// A dot product does not start at zero. It starts at the bits of the float `kRounder`, less the weights' bias times
// the sum of the activations, and so ends as the float `kRounder + dot`, with no conversion. That needs |dot| < 2^22,
// which 128 products of bytes stay within.
#pragma once

#include "backends/cpu/kernels/tile.h"

namespace bitmill::cpu::BITMILL_LEVEL {

BITMILL_INLINE I start_of(const QuantizedChunk& x, int64_t group) {
  return splat(static_cast<int32_t>(x.starts[group]));
}

/// dot * scale.
BITMILL_INLINE F scaled(I dot, F scale) { return (F(dot) - kRounder) * scale; }

/// The same bits in one instruction, given `excess = -kRounder * scale`, which is exact for a scale of 22 bits.
BITMILL_INLINE F scaled(I dot, F scale, F excess) {
  return kFusedFma ? fma(F(dot), scale, excess) : scaled(dot, scale);
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

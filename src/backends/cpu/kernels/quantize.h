// Activations to int8.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// The step that takes the largest value to 127. Sizes are compared as integers, so that a NaN wins and spreads.
BITMILL_INLINE F int8_step(const float* x, int count) {
  I largest{};
  for (int i = 0; i < count; i += kLanes) largest = larger(largest, I(magnitude(load<F>(x + i))));
  return F(max_across(largest)) * (1.0F / 127);
}

BITMILL_INLINE F inverse_step(F step) { return step < 0x1p-120F ? F{} : 1.0F / step; }

inline void quantize(const InputLayout& layout, const float* x, int cols, QuantizedChunk& out) {
  const int group = layout.group;
  const bool chunk_scale = layout.chunk_scale;
  F step = chunk_scale ? int8_step(x, cols) : splat(1.0F);
  F inverse = inverse_step(step);
  out.scale = step[0];
  for (int first = 0, g = 0; first < cols; first += group, ++g) {
    if (!chunk_scale) {
      step = int8_step(x + first, group);
      inverse = inverse_step(step);
    }
    U sum{};
    for (int i = first; i < first + group; i += kLanes) {
      const U codes = U(rounded_bits(fma(load<F>(x + i), inverse, splat(kRounder))));
      store_8(out.codes + i, codes);
      sum += codes;
    }
    const uint32_t total = sum_across(sum)[0];
    out.group_scales[g] = chunk_scale ? 1.0F : step[0];
    out.offsets[g] = static_cast<int32_t>(-layout.bias * total);
    out.sums[g] = out.group_scales[g] * static_cast<float>(static_cast<int32_t>(total));
  }
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

// Activations to int8. Each group has its own step, so an outlier coarsens only its neighbours.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace bitmill::cpu::BITMILL_LEVEL {

/// Up to one group for each lane, from `first` on. `Width` is their size, or 0 where the layout has to say.
template <int Width>
void quantize_groups(const InputLayout& layout, const float* x, int first, int count, QuantizedChunk& out) {
  const int width = Width > 0 ? Width : layout.group;
  x += first * width;
  // Sizes are compared as integers, so that a NaN wins and spreads.
  I sizes[kLanes];
  for (int g = 0; g < kLanes; ++g) {
    I size{};
    for (int i = 0; g < count && i < width; i += kLanes) size = larger(size, I(magnitude(load<F>(x + g * width + i))));
    sizes[g] = size;
  }
  const F steps = F(reduce_each<larger<I>>(sizes)) * (1.0F / 127);
  const F inverses = steps < 0x1p-120F ? F{} : 1.0F / steps;

  U totals[kLanes];
  for (int g = 0; g < kLanes; ++g) {
    U total{};
    for (int i = 0; g < count && i < width; i += kLanes) {
      const U codes = U(rounded_bits(fma(load<F>(x + g * width + i), splat(inverses[g]), splat(kRounder))));
      store_8(out.codes + (first + g) * width + i, codes);
      total += codes;
    }
    totals[g] = total;
  }
  const U total = reduce_each<plus<U>>(totals);
  store(out.starts + first, U(splat(kRounder)) - static_cast<uint32_t>(layout.bias) * total);
  store(out.steps + first, steps);
  store(out.sums + first, steps * to_float(I(total)));
}

inline void quantize(const InputLayout& layout, const float* x, int cols, QuantizedChunk& out) {
  const auto some = layout.group == 16   ? quantize_groups<16>
                    : layout.group == 32 ? quantize_groups<32>
                                         : quantize_groups<0>;
  const int groups = cols / layout.group;
  for (int g = 0; g < groups; g += kLanes) some(layout, x, g, std::min(kLanes, groups - g), out);
}

}  // namespace bitmill::cpu::BITMILL_LEVEL

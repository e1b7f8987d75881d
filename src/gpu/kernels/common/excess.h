// Numbers reach the tensor cores as f16, whose range is narrow. A power of two brings them into it and costs no bits.
#pragma once

#include "gpu/lang/warp.h"

namespace bitmill::gpu {

/// The bits of the largest magnitude across a warp. They order as magnitudes do, and a NaN comes out on top.
inline U32 largest_bits(const Vals<float>& values) {
  U32 largest = 0;
  for (const F32& v : values) largest = max(largest, bitcast<uint32_t>(abs(v)));
  return warp_max(largest);
}

/// The power of two by which a magnitude lies outside the binades from 2^lowest to 2^highest.
class Excess {
 public:
  /// The exponent stops here, so that its power of two still leaves room for sums in f32.
  static constexpr int kLeastExponent = -100;

  Excess(U32 magnitude_bits, int lowest, int highest) {
    const U32 binade = max(magnitude_bits >> 23, U32(kBias + lowest + kLeastExponent));
    const U32 excess = binade + kBias - min(max(binade, U32(kBias + lowest)), U32(kBias + highest));
    // Zeros fit any exponent. One halfway down neither outweighs tiny neighbours nor vanishes beside huge ones.
    biased_ = select(magnitude_bits == 0, U32(kBias + kLeastExponent / 2), excess);
  }

  [[nodiscard]] F32 exponent() const { return convert<float>(bitcast<int32_t>(biased_ - kBias)); }
  /// 2^exponent, and its inverse, which brings the numbers within the binades.
  [[nodiscard]] F32 factor() const { return bitcast<float>(biased_ << 23); }
  [[nodiscard]] F32 inverse() const { return bitcast<float>((2 * kBias - biased_) << 23); }

 private:
  static constexpr int kBias = 127;

  U32 biased_;
};

}  // namespace bitmill::gpu

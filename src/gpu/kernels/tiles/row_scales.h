// What brings weights of any size into f16's range, for the kernels that multiply in f16.
//
// Each row gets the power of two that takes its largest weight to just under 2^15. The decoder folds that into the
// scales that it applies anyway, and the kernel divides the row's sums by it. Tiles whose weights f16 holds as they
// are have no row scales, and their kernels no trace of them.
#pragma once

#include "gpu/kernels/tiles/weights.h"
#include "gpu/lang/builder.h"

namespace bitmill::gpu {

/// Those of a lane's two rows.
class RowScales {
 public:
  /// All 1.
  RowScales() = default;
  /// `all` is `Segment::row_scales`, and `row_tile` counts through all its experts.
  RowScales(Ptr<float> all, U32 row_tile, U32 lane)
      : scales_((all + mul_wide(row_tile, kTileRows) + lane / 4 * 2).load(2)) {}

  [[nodiscard]] F32 scale(int half) const { return scales_[half]; }
  /// Negating the exponent is exact.
  [[nodiscard]] F32 inverse(int half) const { return bitcast<float>(0x7F000000 - bitcast<uint32_t>(scales_[half])); }

 private:
  Vals<float> scales_{1.0F, 1.0F};
};

/// False for F16, which is multiplied as it is stored.
inline bool may_need_row_scales(const Format& format) { return format.code.encoding != Encoding::f16; }

/// Of a segment's row scales.
inline int64_t row_scale_bytes(const Segment& segment) {
  return segment.experts * segment.row_tiles() * kRowScaleBytes;
}

/// Measures the segment's tiles, and writes their row scales to `to`. Sets the 32-bit word after those to 1 if the
/// weights need them, and else leaves it alone.
void lower_row_scales(const Segment& segment, std::byte* to, Plan& plan);

}  // namespace bitmill::gpu

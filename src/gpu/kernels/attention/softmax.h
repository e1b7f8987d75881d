// The softmax of a row whose scores arrive a tile at a time. Scores are powers of two.
#pragma once

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {

/// Below any real score, but finite: a row that has seen only masked scores must not subtract infinities.
constexpr float kNoScore = std::numeric_limits<float>::lowest();

/// The row lies across four adjacent lanes, as in an mma C fragment.
class RunningSoftmax {
 public:
  explicit RunningSoftmax(KernelBuilder& k) : peak_(k.variable<float>(kNoScore)), total_(k.variable<float>()) {}

  /// Turns `scores` into weights. Returns the factor that brings sums of earlier weights to the same scale.
  [[nodiscard]] F32 advance(Vals<float>& scores) const {
    const F32 old_peak = *peak_;
    const F32 new_peak = max(old_peak, warp_max(maximum(scores), kRow));
    const F32 factor = exp2(old_peak - new_peak);
    for (F32& score : scores) score = exp2(score - new_peak);
    total_.set(fma(*total_, factor, sum(scores)));
    peak_.set(new_peak);
    return factor;
  }

  [[nodiscard]] F32 peak() const { return *peak_; }
  /// The sum of the weights.
  [[nodiscard]] F32 total() const { return warp_sum(*total_, kRow); }

 private:
  static constexpr Lanes kRow{.count = 4};

  Var<float> peak_;
  Var<float> total_;  // of this lane's
};

inline U32 pack_weights(F32 low, F32 high) { return bitcast<uint32_t>(pack_f16(low, high)); }

}  // namespace bitmill::gpu

// The softmax of a row whose scores arrive a tile at a time. Scores are in base 2.
//
// A value's exponent (kv_page.h) is added to its token's score. Then the weight, which becomes f16, already holds the
// value's power of two, and the running maximum keeps it in range. The sum of the weights takes the exponent out again.
#pragma once

#include "gpu/kernels/common/excess.h"
#include "gpu/kernels/common/math.h"
#include "gpu/lang/fragment.h"

namespace bitmill::gpu {

/// Below any real score, but finite: a row that has seen only masked scores must not subtract infinities.
constexpr float kNoScore = std::numeric_limits<float>::lowest();

/// Takes a value's exponent out of a weight. It is finite even for a slot that was never written.
inline F32 without_exponent(F32 exponent) { return exp2(min(-exponent, F32(float{-Excess::kLeastExponent}))); }

/// The row lies across `kLanesOfRow`.
class OnlineSoftmax {
 public:
  /// The maximum follows the scores only once they pass it by `slack`, so weights reach 2^slack.
  explicit OnlineSoftmax(KernelBuilder& k, float slack = 0)
      : slack_(slack), max_(k.variable<float>(kNoScore)), sum_(k.variable<float>()) {}

  /// Turns `scores`, which count in `unit`s, into weights. Returns the factor that brings sums of earlier weights to
  /// the same scale: exactly 1 if the maximum has not moved.
  [[nodiscard]] F32 advance(Vals<float>& scores, F32 unit = 1.0F) const {
    const F32 old_max = *max_;
    const F32 highest = warp_max(maximum(scores), kLanesOfRow) * unit;
    const F32 new_max = slack_ > 0 ? select(highest > old_max + slack_, highest, old_max) : max(old_max, highest);
    const F32 factor = exp2(old_max - new_max);
    for (F32& score : scores) score = exp2(fma(score, unit, -new_max));
    max_.set(new_max);
    return factor;
  }
  /// After each `advance`, with its factor and the sum of this lane's weights.
  void add(F32 factor, F32 weights) const { sum_.set(fma(*sum_, factor, weights)); }

  [[nodiscard]] F32 max_score() const { return *max_; }
  [[nodiscard]] F32 weight_sum() const { return warp_sum(*sum_, kLanesOfRow); }

 private:
  float slack_;
  Var<float> max_;
  Var<float> sum_;  // of this lane's weights
};

}  // namespace bitmill::gpu

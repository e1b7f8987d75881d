// The second half of a low-rank adapter (LoRA). The first half is further rows of the matmul that it adapts.
#pragma once

#include <array>
#include <cstdint>

#include "bitmill/activation.h"
#include "bitmill/tensor.h"

namespace bitmill {

constexpr int64_t kRankStep = 4;
constexpr int64_t kMaxLowRankParts = 8;

/// Row i of `sums` gains `bias` and, with a = `adapters[i]`, its slice a of `reduced` times block a of `expansion`.
/// Then y = activation(sums), or if `gated` activation(first half) * second half.
///
/// The columns of `sums` form parts, such as Q, K and V, each with its own slices of `reduced`. A negative adapter adds
/// nothing; one out of range also faults the device.
struct LowRank {
  Tensor sums;                                        // f32 [M, N]
  Tensor reduced;                                     // f32 [M, parts * count * rank], by part and then by adapter
  Tensor expansion;                                   // f32 [count * rank, N]
  Tensor adapters;                                    // i32 [1, M]; no op of the same program writes it
  Tensor y;                                           // f32 [M, N], or [M, N / 2] if gated
  int64_t rank = 0;                                   // a multiple of `kRankStep`
  std::array<int32_t, kMaxLowRankParts> part_ends{};  // rising; the last part's is N
  Tensor bias;                                        // f32 [1, y.cols]; optional
  Tensor up_bias;                                     // the same for the second half, if gated and there is a bias
  Activation activation = Activation::none;
  bool gated = false;
  bool accumulate = false;  // add to y

  [[nodiscard]] int64_t count() const { return expansion.rows / rank; }
  [[nodiscard]] int64_t parts() const { return reduced.cols / expansion.rows; }
};

}  // namespace bitmill

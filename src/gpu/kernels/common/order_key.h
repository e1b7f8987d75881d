// Scores as unsigned integers in the same order, which a warp compares in one instruction.
#pragma once

#include "gpu/kernels/common/math.h"

namespace bitmill::gpu {

constexpr uint32_t kKeyOfZero = 0x80000000;

/// NaN counts as minus infinity, and the two zeros are equal. No score has the key 0.
inline U32 order_key(F32 score) {
  const U32 bits = bitcast<uint32_t>(max(score, -kInfinity));
  return select(bits < kKeyOfZero, bits + kKeyOfZero, -bits);
}

inline F32 score_of_key(U32 key) { return bitcast<float>(select(key < kKeyOfZero, -key, key - kKeyOfZero)); }

}  // namespace bitmill::gpu

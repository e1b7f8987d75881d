// The 8-bit float of the FP8 tensor cores: 4 bits of exponent and 3 of mantissa, no infinities, and 448 at most.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/half.h"

namespace bitmill::gpu::checker {

/// Moved into an f16, whose exponent has one more bit, the same bits are 256 times too small.
constexpr float e4m3_to_float(uint32_t byte) {
  const uint32_t rest = byte & 0x7FU;
  return 256 * f16_to_float(static_cast<uint16_t>((byte & 0x80U) << 8 | (rest == 0x7FU ? 0x7E00U : rest << 7)));
}

/// Rounds to nearest even, and saturates.
constexpr uint32_t float_to_e4m3(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 24 & 0x80U;
  const uint32_t rest = bits & 0x7FFFFFFFU;
  if (rest > 0x7F800000U) return 0x7FU;
  if (rest < std::bit_cast<uint32_t>(0x1p-6F)) {  // Adding 2^14 leaves a subnormal's bits, rounded, at the bottom.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0x1p14F) & 0xFU);
  }
  return sign | std::min((rest - (120U << 23) + 0x7FFFFU + (rest >> 20 & 1U)) >> 20, 0x7EU);
}

}  // namespace bitmill::gpu::checker

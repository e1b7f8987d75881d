// Conversions between float and the two 16-bit float types, which are held as their bits. All round to nearest even.
#pragma once

#include <bit>
#include <cstdint>

namespace bitmill {

constexpr float f16_to_float(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t rest = half & 0x7FFFU;
  if (rest >= 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | rest << 13);
  if (rest >= 0x0400U) return std::bit_cast<float>(sign | ((rest << 13) + (112U << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F));
}

constexpr uint16_t float_to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 16 & 0x8000U;
  const uint32_t rest = bits & 0x7FFFFFFFU;
  if (rest >= 0x47800000U) return static_cast<uint16_t>(sign | (rest > 0x7F800000U ? 0x7E00U : 0x7C00U));
  if (rest < 0x38800000U) {  // Adding 0.5 leaves the subnormal's bits, rounded, at the bottom of the mantissa.
    return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0.5F) - 0x3F000000U));
  }
  return static_cast<uint16_t>(sign | (rest - (112U << 23) + 0xFFFU + (rest >> 13 & 1U)) >> 13);
}

constexpr float bf16_to_float(uint16_t half) { return std::bit_cast<float>(static_cast<uint32_t>(half) << 16); }

constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return static_cast<uint16_t>(bits >> 16 | 0x40U);
  return static_cast<uint16_t>((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

}  // namespace bitmill

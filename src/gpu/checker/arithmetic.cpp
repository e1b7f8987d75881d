#include "gpu/checker/arithmetic.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/half.h"
#include "gpu/checker/e4m3.h"
#include "gpu/checker/lanes.h"

namespace bitmill::gpu::checker {
namespace {

using ir::Op;
using ir::Type;

template <class T, class Function>
void map_lanes(uint32_t* __restrict result, const uint32_t* a, const uint32_t* b, const uint32_t* c) {
  for (int i = 0; i < kWarpSize; ++i) {
    if constexpr (std::is_invocable_v<Function, T>) {
      set_lane(result, i, Function{}(get_lane<T>(a, i)));
    } else if constexpr (std::is_invocable_v<Function, T, T>) {
      set_lane(result, i, Function{}(get_lane<T>(a, i), get_lane<T>(b, i)));
    } else {
      set_lane(result, i, Function{}(get_lane<T>(a, i), get_lane<T>(b, i), get_lane<T>(c, i)));
    }
  }
}

/// From a function of one, two or three T. A u32 source of a u64 op arrives with junk in its high half.
template <class T, class Function>
LaneFunction each(Function /*function*/) {
  return Vectorised<&map_lanes<T, Function>>::best();
}

float low_half(uint32_t pair) { return f16_to_float(static_cast<uint16_t>(pair)); }
float high_half(uint32_t pair) { return f16_to_float(static_cast<uint16_t>(pair >> 16)); }
uint32_t to_f16(float v) { return v == v ? float_to_f16(v) : 0x7FFFU; }
uint32_t to_bf16(float v) { return v == v ? float_to_bf16(v) : 0x7FFFU; }
uint32_t pack_halves(float low, float high) { return to_f16(low) | to_f16(high) << 16; }

template <class Function>
LaneFunction each_half(Function /*function*/) {
  return each<uint32_t>([](uint32_t a, uint32_t b) {
    return pack_halves(Function{}(low_half(a), low_half(b)), Function{}(high_half(a), high_half(b)));
  });
}

/// a b + c for three f16, rounded to odd, so that rounding it to f16 is the same as rounding the exact value.
float fma_for_half(float a, float b, float c) {
  const float product = a * b;  // exact
  const float sum = product + c;
  const float from_c = sum - product;
  const float lost = (product - (sum - from_c)) + (c - from_c);
  const auto bits = std::bit_cast<uint32_t>(sum);
  const uint32_t overshot = (bits ^ std::bit_cast<uint32_t>(lost)) >> 31;
  return std::abs(lost) > 0 ? std::bit_cast<float>((bits - overshot) | 1U) : sum;
}

// -0 is less than +0, and a NaN loses to a number.
constexpr auto kMin = [](float a, float b) {
  const auto either = std::bit_cast<float>(std::bit_cast<uint32_t>(a) | std::bit_cast<uint32_t>(b));
  return a == b ? either : a < b || b != b ? a : b;
};
constexpr auto kMax = [](float a, float b) { return -kMin(-a, -b); };

float flush(float v) { return std::abs(v) < std::numeric_limits<float>::min() ? std::copysign(0.0F, v) : v; }

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  const auto pick = [&](uint32_t nibble) {
    const uint32_t byte = ((nibble & 4U) != 0 ? high : low) >> 8 * (nibble & 3U) & 0xFFU;
    return (nibble & 8U) != 0 ? (byte >> 7) * 0xFFU : byte;
  };
  return pick(selector) | pick(selector >> 4) << 8 | pick(selector >> 8) << 16 | pick(selector >> 12) << 24;
}

template <class T>
T saturate(float v) {
  using Limits = std::numeric_limits<T>;
  const float rounded = std::nearbyint(v);
  if (v != v) return sizeof(T) == 8 ? Limits::max() / 2 + 1 : 0;
  if (rounded >= static_cast<float>(Limits::max())) return Limits::max();
  return rounded <= static_cast<float>(Limits::min()) ? Limits::min() : static_cast<T>(rounded);
}

template <class T>
LaneFunction comparison(Op op) {
  switch (op) {
    case Op::equal: return each<T>([](T a, T b) { return a == b; });
    case Op::not_equal: return each<T>([](T a, T b) { return a != b; });
    case Op::less: return each<T>([](T a, T b) { return a < b; });
    case Op::less_equal: return each<T>([](T a, T b) { return a <= b; });
    default: return nullptr;
  }
}

template <class T>
LaneFunction unsigned_op(Op op) {
  constexpr uint32_t kBits = 8 * sizeof(T);
  switch (op) {
    case Op::add: return each<T>([](T a, T b) { return a + b; });
    case Op::sub: return each<T>([](T a, T b) { return a - b; });
    case Op::mul: return each<T>([](T a, T b) { return a * b; });
    case Op::div: return each<T>([](T a, T b) { return b == 0 ? ~T{0} : a / b; });
    case Op::rem: return each<T>([](T a, T b) { return b == 0 ? ~T{0} : a % b; });
    case Op::min: return each<T>([](T a, T b) { return a < b ? a : b; });
    case Op::max: return each<T>([](T a, T b) { return a < b ? b : a; });
    case Op::fma: return each<T>([](T a, T b, T c) { return a * b + c; });
    case Op::neg: return each<T>([](T a) { return T{0} - a; });
    case Op::bit_and: return each<T>([](T a, T b) { return a & b; });
    case Op::bit_or: return each<T>([](T a, T b) { return a | b; });
    case Op::bit_xor: return each<T>([](T a, T b) { return a ^ b; });
    case Op::bit_not: return each<T>([](T a) { return ~a; });
    case Op::shl: return each<T>([](T a, T b) { return static_cast<uint32_t>(b) < kBits ? a << b % kBits : 0; });
    case Op::shr: return each<T>([](T a, T b) { return static_cast<uint32_t>(b) < kBits ? a >> b % kBits : 0; });
    default: return comparison<T>(op);
  }
}

LaneFunction u32_op(const ir::Inst& inst) {
  using T = uint32_t;
  const bool by_power_of_two = inst.src.back().is_constant() && std::has_single_bit(inst.src.back().bits);
  if (inst.op == Op::rem && by_power_of_two) return each<T>([](T a, T b) { return a & (b - 1); });
  if (inst.op == Op::div && by_power_of_two) {  // the exponent of b as a float is the shift, and this vectorises
    return each<T>([](T a, T b) {
      return a >> ((std::bit_cast<T>(static_cast<float>(static_cast<int32_t>(b))) >> 23) - 127) % 32;
    });
  }
  switch (inst.op) {
    case Op::permute: return each<T>([](T a, T b, T c) { return permute(a, b, c); });
    case Op::count_bits: return each<T>([](T a) { return std::popcount(a); });
    case Op::count_leading_zeros: return each<T>([](T a) { return std::countl_zero(a); });
    case Op::mul_wide: return each<T>([](T a, T b) { return uint64_t{a} * b; });
    default: return unsigned_op<T>(inst.op);
  }
}

LaneFunction s32_op(Op op) {
  using T = int32_t;
  switch (op) {
    case Op::div: return each<T>([](T a, T b) { return b == 0 ? -1 : static_cast<T>(int64_t{a} / b); });
    case Op::rem: return each<T>([](T a, T b) { return b == 0 ? -1 : static_cast<T>(int64_t{a} % b); });
    case Op::min: return each<T>([](T a, T b) { return a < b ? a : b; });
    case Op::max: return each<T>([](T a, T b) { return a < b ? b : a; });
    case Op::abs: return each<uint32_t>([](uint32_t a) { return a >> 31 != 0 ? 0 - a : a; });
    case Op::shr: return each<uint32_t>([](uint32_t a, uint32_t b) { return static_cast<T>(a) >> (b < 31 ? b : 31); });
    case Op::less:
    case Op::less_equal: return comparison<T>(op);
    default: return unsigned_op<uint32_t>(op);
  }
}

LaneFunction f32_op(Op op) {
  using T = float;
  switch (op) {
    case Op::add: return each<T>([](T a, T b) { return a + b; });
    case Op::sub: return each<T>([](T a, T b) { return a - b; });
    case Op::mul: return each<T>([](T a, T b) { return a * b; });
    case Op::div: return each<T>([](T a, T b) { return a / b; });
    case Op::min: return each<T>(kMin);
    case Op::max: return each<T>(kMax);
    case Op::fma: return each<T>([](T a, T b, T c) { return std::fma(a, b, c); });
    case Op::neg: return each<T>([](T a) { return -a; });
    case Op::abs: return each<T>([](T a) { return std::abs(a); });
    case Op::round: return each<T>([](T a) { return std::nearbyint(a); });
    case Op::exp2: return each<T>([](T a) { return a < -126 ? 0 : std::exp2(a); });
    case Op::log2: return each<T>([](T a) { return std::log2(flush(a)); });
    case Op::reciprocal: return each<T>([](T a) { return flush(1 / flush(a)); });
    case Op::rsqrt: return each<T>([](T a) { return 1 / std::sqrt(flush(a)); });
    case Op::sqrt: return each<T>([](T a) { return std::sqrt(flush(a)); });
    case Op::sin: return each<T>([](T a) { return std::sin(flush(a)); });
    case Op::cos: return each<T>([](T a) { return std::cos(a); });
    case Op::pack_f16: return each<T>([](T a, T b) { return pack_halves(a, b); });
    case Op::pack_bf16: return each<T>([](T a, T b) { return to_bf16(a) | to_bf16(b) << 16; });
    case Op::pack_e4m3: return each<T>([](T a, T b) { return float_to_e4m3(a) | float_to_e4m3(b) << 8; });
    default: return comparison<T>(op);
  }
}

LaneFunction f16x2_op(const ir::Inst& inst) {
  using T = uint32_t;
  switch (inst.op) {
    case Op::add: return each_half([](float a, float b) { return a + b; });
    case Op::sub: return each_half([](float a, float b) { return a - b; });
    case Op::mul: return each_half([](float a, float b) { return a * b; });
    case Op::min: return each_half(kMin);
    case Op::max: return each_half(kMax);
    case Op::fma:
      return each<T>([](T a, T b, T c) {
        return pack_halves(fma_for_half(low_half(a), low_half(b), low_half(c)),
                           fma_for_half(high_half(a), high_half(b), high_half(c)));
      });
    case Op::neg: return each<T>([](T a) { return a ^ 0x80008000U; });
    case Op::abs: return each<T>([](T a) { return a & 0x7FFF7FFFU; });
    case Op::unpack_f16:
      return inst.imm == 0 ? each<T>([](T a) { return low_half(a); }) : each<T>([](T a) { return high_half(a); });
    default: return nullptr;
  }
}

template <class From>
LaneFunction from_integer(Type to) {
  if (to == Type::f32) return each<From>([](From a) { return static_cast<float>(a); });
  if (to == Type::u64) return each<From>([](From a) { return static_cast<uint64_t>(a); });
  return each<From>([](From a) { return static_cast<uint32_t>(a); });
}

LaneFunction conversion(Type from, Type to) {
  if (from == Type::u64) return from_integer<uint64_t>(to);
  if (from == Type::s32) return from_integer<int32_t>(to);
  if (from != Type::f32) return from_integer<uint32_t>(to);
  if (to == Type::u64) return each<float>([](float a) { return saturate<uint64_t>(a); });
  if (to == Type::s32) return each<float>([](float a) { return saturate<int32_t>(a); });
  return each<float>([](float a) { return saturate<uint32_t>(a); });
}

}  // namespace

LaneFunction lane_function(const ir::Inst& inst) {
  if (inst.src.empty() || !(ir::is_pure(inst.op) || inst.op == Op::read)) return nullptr;
  const Type source = inst.src[0].type;
  const Type result = inst.dst[0].type;
  if (inst.op == Op::convert) return conversion(source, result);
  if (inst.op == Op::read || inst.op == Op::bitcast) {
    return has_two_rows(result) ? from_integer<uint64_t>(Type::u64) : from_integer<uint32_t>(Type::u32);
  }
  if (inst.op == Op::select) {
    if (result != Type::u64)
      return each<uint32_t>([](uint32_t p, uint32_t a, uint32_t b) { return (p & a) | (~p & b); });
    return each<uint64_t>([](uint64_t p, uint64_t a, uint64_t b) { return (p & 1) != 0 ? a : b; });
  }
  switch (source) {
    case Type::s32: return s32_op(inst.op);
    case Type::u64: return unsigned_op<uint64_t>(inst.op);
    case Type::f32: return f32_op(inst.op);
    case Type::f16x2: return f16x2_op(inst);
    default: return u32_op(inst);
  }
}

}  // namespace bitmill::gpu::checker

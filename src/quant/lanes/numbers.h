// From floats to the numbers that a field can hold, a lane at a time. See prelude.h.
#pragma once

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline F all(float x) { return x - F{}; }
inline F magnitude(F x) { return F(U(x) & 0x7FFFFFFFU); }
/// A true comparison is -1 in its lane.
inline I not_finite(F x) { return I(magnitude(x)) >= 0x7F800000; }

inline bool any(I mask) {
  int32_t joined = 0;
  for (int lane = 0; lane < kLanes; ++lane) joined |= mask[lane];
  return joined != 0;
}

/// The factor that takes a weight less the offset to its code.
inline F inverse_of(F scale) { return magnitude(scale) > 1e-37F ? 1.0F / scale : F{}; }

/// These two are base/half.h without its branches. A 16-bit float is the low half of its lane.
[[gnu::always_inline]] inline F widen(U bits, Encoding encoding) {
  if (encoding != Encoding::f16) return F(encoding == Encoding::f32 ? bits : bits << 16);
  const I rest = I(bits & 0x7FFFU);
  const I normal = (rest << 13) + (112 << 23) + ((rest >= 0x7C00) & (112 << 23));
  const I subnormal = I(__builtin_convertvector(rest, F) * 0x1p-24F);
  return F(U(rest >= 0x0400 ? normal : subnormal) | (bits & 0x8000U) << 16);
}

/// What is not finite becomes infinite.
[[gnu::always_inline]] inline U narrow(F x, Encoding encoding) {
  if (encoding == Encoding::f32) return U(x);
  const U sign = U(x) >> 16 & 0x8000U;
  const U rest = U(min(magnitude(x), all(kInfinity)));
  if (encoding == Encoding::bf16) return sign | (rest + 0x7FFFU + (rest >> 16 & 1U)) >> 16;
  const U normal = (rest - (112U << 23) + 0xFFFU + (rest >> 13 & 1U)) >> 13;
  const U subnormal = U(F(rest) + 0.5F) - 0x3F000000U;
  return sign | (I(rest) >= 0x47800000 ? U{} + 0x7C00U : I(rest) < 0x38800000 ? subnormal : normal);
}

/// The two ways to round to the nearest of listed levels. As types, they keep the choice out of the inner loops.
struct Integers {
  explicit Integers(const Levels& levels) : low(all(levels.lowest())), high(all(levels.highest())), bias(levels.bias) {}
  [[nodiscard]] F value(F x) const { return round(min(max(x, low), high)); }
  [[nodiscard]] U bits(F x) const { return U(__builtin_convertvector(value(x), I) + bias); }

  F low, high;
  int bias;
};

struct Table {
  explicit Table(const Levels& listed) : levels(listed) {}
  [[nodiscard]] F value(F x) const {
    F nearest = all(levels.lowest());
    for (int i = 1; i < levels.count(); ++i) nearest = x > levels.midpoints[i - 1] ? all(levels.values[i]) : nearest;
    return nearest;
  }
  [[nodiscard]] U bits(F x) const {
    U nearest = U{} + levels.bits[0];
    for (int i = 1; i < levels.count(); ++i) nearest = x > levels.midpoints[i - 1] ? U{} + levels.bits[i] : nearest;
    return nearest;
  }

  const Levels& levels;
};

struct Level {
  F value;
  U bits;
};

/// The levels near `x`, ascending: the nearest alone for a 16-bit or 32-bit float, else one or more on each side.
struct Candidates {
  static constexpr int kFarthest = 3;

  Candidates(const Levels& levels, F x) {
    if (!levels.is_listed()) {
      at[0].bits = narrow(x, levels.encoding);
      at[0].value = widen(at[0].bits, levels.encoding);
    } else if (levels.count() == 1) {
      at[0] = {all(levels.lowest()), U{}};
    } else if (levels.is_uniform()) {
      const Integers integers(levels);
      const F below = integers.value(x - 0.5F);
      count = 2;
      for (int i = 0; i < count; ++i) {
        at[i] = {integers.value(below + static_cast<float>(i)), integers.bits(below + static_cast<float>(i))};
      }
    } else {
      count = levels.encoding == Encoding::e4m3 ? 2 * kFarthest : 2;
      for (int i = 0; i < count; ++i) at[i] = Level{F{}, U{}};
      for (int lane = 0; lane < kLanes; ++lane) {
        const int first = levels.index_above(x[lane]) - count / 2;
        for (int i = 0; i < count; ++i) {
          const int index = std::clamp(first + i, 0, levels.count() - 1);
          at[i].value[lane] = levels.values[index];
          at[i].bits[lane] = levels.bits[index];
        }
      }
    }
  }

  Level at[2 * kFarthest];
  int count = 1;
};

// The numbers that a field can hold, for the encoder.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "quant/format.h"

namespace bitmill {

/// Four floats in one SIMD register, on every target of g++ and clang.
using Lanes = float __attribute__((vector_size(16)));
using Indices = int32_t __attribute__((vector_size(16)));
constexpr int kLanes = 4;

inline Lanes load_lanes(const float* first) { return Lanes{first[0], first[1], first[2], first[3]}; }

struct Level {
  float value = 0;
  uint32_t bits = 0;
};

class Levels {
 public:
  /// An absent field holds just `if_absent`.
  explicit Levels(const Field& field, float if_absent = 0);

  /// False for a field of 16 bits or more, which has only `nearest`.
  [[nodiscard]] bool is_listed() const { return !levels_.empty(); }
  [[nodiscard]] int count() const { return static_cast<int>(levels_.size()); }
  [[nodiscard]] float lowest() const { return levels_.front().value; }
  [[nodiscard]] float highest() const { return levels_.back().value; }
  /// The one of those two that is farther from zero.
  [[nodiscard]] float extreme() const { return -lowest() > highest() ? lowest() : highest(); }
  [[nodiscard]] bool is_uniform() const { return uniform_; }

  [[nodiscard]] Level nearest(float x) const;
  /// Replaces `out` with up to `reach` levels on each side of `x`; with the nearest alone, if they are not listed.
  void around(float x, int reach, std::vector<Level>& out) const;

  /// The bits of the level nearest to each lane.
  [[nodiscard]] std::array<uint32_t, kLanes> nearest_bits(Lanes x) const;

  /// Calls `body` with a function from `Lanes` to the values of the nearest levels. Choosing it outside the caller's
  /// loop lets that loop stay in registers.
  template <class Body>
  auto with_rounding(const Body& body) const {
    if (uniform_) return body([low = lowest(), high = highest()](Lanes x) { return round_between(x, low, high); });
    if (count() <= 16) return body([this](Lanes x) { return round_to_table(x); });
    return body([this](Lanes x) {
      return Lanes{nearest(x[0]).value, nearest(x[1]).value, nearest(x[2]).value, nearest(x[3]).value};
    });
  }

 private:
  static Lanes round_between(Lanes x, float low, float high) {
    constexpr float kShift = 0x1.8p23F;  // adding it pushes the fraction out of the mantissa
    x = x > low ? x : Lanes{low, low, low, low};
    x = x < high ? x : Lanes{high, high, high, high};
    return (x + kShift) - kShift;
  }

  [[nodiscard]] Lanes round_to_table(Lanes x) const {
    const auto index = index_in_table(x);
    return Lanes{levels_[index[0]].value, levels_[index[1]].value, levels_[index[2]].value, levels_[index[3]].value};
  }

  /// A true comparison is -1 in its lane.
  [[nodiscard]] Indices index_in_table(Lanes x) const {
    Indices index{};
    for (const float midpoint : midpoints_) index -= x > midpoint;
    return index;
  }

  Encoding encoding_;
  std::vector<Level> levels_;     // ascending
  std::vector<float> midpoints_;  // between neighbours
  bool uniform_ = false;          // consecutive integers
};

}  // namespace bitmill

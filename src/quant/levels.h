// The numbers that a field can hold, for the encoder.
#pragma once

#include <cstdint>
#include <vector>

#include "quant/format.h"

namespace bitmill {

/// Four floats in one SIMD register, on every target of g++ and clang.
using Lanes = float __attribute__((vector_size(16)));
constexpr int kLanes = 4;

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

  /// The values of `nearest`, but for ties.
  [[nodiscard]] Lanes round(Lanes x) const {
    if (!uniform_) return round_to_table(x);
    constexpr float kShift = 0x1.8p23F;  // adding it pushes the fraction out of the mantissa
    const Lanes low = Lanes{} + lowest();
    const Lanes high = Lanes{} + highest();
    x = x > low ? x : low;
    x = x < high ? x : high;
    return (x + kShift) - kShift;
  }

 private:
  [[nodiscard]] Lanes round_to_table(Lanes x) const;

  Encoding encoding_;
  std::vector<Level> levels_;     // ascending
  std::vector<float> midpoints_;  // between neighbours
  bool uniform_ = false;          // consecutive integers
};

}  // namespace bitmill

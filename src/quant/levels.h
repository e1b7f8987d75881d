// The numbers that a field can hold, for the encoder.
#pragma once

#include <cstdint>
#include <vector>

#include "quant/format.h"

namespace bitmill {

struct Levels {
  /// An absent field holds just `if_absent`.
  Levels(const Field& field, float if_absent);

  /// False for a field of 16 bits or more.
  [[nodiscard]] bool is_listed() const { return !values.empty(); }
  /// Consecutive integers.
  [[nodiscard]] bool is_uniform() const {
    return encoding == Encoding::integer || encoding == Encoding::twos_complement;
  }
  [[nodiscard]] int count() const { return static_cast<int>(values.size()); }
  [[nodiscard]] float lowest() const { return values.front(); }
  [[nodiscard]] float highest() const { return values.back(); }
  /// The one of those two that is farther from zero.
  [[nodiscard]] float extreme() const { return -lowest() > highest() ? lowest() : highest(); }
  /// The index of the first value that is not below `x`, or `count()`.
  [[nodiscard]] int index_above(float x) const;

  Encoding encoding;
  int bias;
  std::vector<float> values;  // ascending
  std::vector<uint32_t> bits;
  std::vector<float> midpoints;  // between neighbours
};

}  // namespace bitmill
